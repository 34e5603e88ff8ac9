"""The torch executor on a GPU: with Triton's kernels in its table, a step buffer and CUDA graphs."""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future

import numpy as np
import torch

from abreast.backends.base import Limits, Shard
from abreast.backends.cuda import abi, faults, self_test
from abreast.backends.cuda.buffers import Bucket, BufferViews, ResultBuffer, StepBuffer, views
from abreast.backends.cuda.feeding import RunningStep, check_feeding
from abreast.backends.cuda.footprint import GpuFootprint, head_inputs
from abreast.backends.cuda.graphs import Graphs, Work
from abreast.backends.cuda.hardware import tiling_for
from abreast.backends.cuda.toolchain import KERNEL_PACKAGE, REINSTALL
from abreast.backends.cuda.tuning.timing import Timing
from abreast.backends.cuda.tuning.tuner import tune
from abreast.backends.torch.device import gpu_name, out_of_memory
from abreast.backends.torch.executor import TorchExecutor
from abreast.backends.torch.table import KERNELS, SAMPLING, KernelTable
from abreast.backends.worst_step import made_up_step, worst_step
from abreast.core.feed import FedStep
from abreast.core.notices import notice, progress
from abreast.core.sizes import format_size
from abreast.core.step import PAGE, Picked, Step
from abreast.options.config import EngineConfig
from abreast.program.kv_dtype import method_suffix
from abreast.program.op import Access
from abreast.system.host import Memory

ALL_KERNELS = ("all",)


class GpuExecutor(TorchExecutor):
    """Making one runs the self-test. Loading it captures the graphs, and then checks the memory plan by the worst step.

    With the names of some ``kernels``, or ``ALL_KERNELS``, it runs those and skips both checks.
    """

    footprint: GpuFootprint
    _feed: Callable[[int], None]
    """Launches the kernel for so many feeds of the step that was last sent."""

    def __init__(self, shard: Shard, config: EngineConfig, device: str, kernels: Collection[str] | None = None) -> None:
        super().__init__(shard, config, device)
        self._on_gpu, self._checks, self._eager = self.device.type == "cuda", kernels is None, config.enforce_eager
        self._tiling = tiling_for(self.device, config.deterministic, self._weights.dtype.itemsize)
        self.timings: list[Timing] = []
        """What tuning timed for this model, at this start or an earlier one."""
        self.footprint, self._graphs = GpuFootprint(self.sizes, not self._eager), Graphs(self.device)
        if tuned := self_test.can_use_triton(config) if kernels is None else bool(kernels):
            self._sampler = importlib.import_module(KERNEL_PACKAGE).sample
        self.table = KernelTable(shard, KERNELS if tuned else (), join_weights=True)
        self._stages = self.table.fuse(self.program.body) + self.table.fuse(self.program.head)
        if kernels is None:
            with self._doing("the self-test"):
                kernels = (test := self_test.SelfTest(self, config, self._tiling)).choose(self._stages)
                tune(self, test, config, self._stages, kernels)
            self._free_idle_memory()
        every = {SAMPLING, *(kernel.name for kernel in KERNELS)}
        self.kernels = self.table.chosen = every if kernels is ALL_KERNELS else set(kernels)
        self.footprint.plain_attention = bool(self.program.caches) and "attention" not in self.kernels

        gpu, names = gpu_name(self.device), ", ".join(sorted(self.kernels)) or "nothing"
        how = "deterministic Triton" if config.deterministic else "Triton" if self.kernels else "plain torch"
        arithmetic = f"{self.info.arithmetic} with kernels for {names}{f' on {gpu}' if config.deterministic else ''}"
        summary = f"{gpu}, in {self.dtype} with {how}{method_suffix(self.program)}"
        self.info = self.info._replace(summary=summary, arithmetic=arithmetic)

    @property
    def loaded_bytes(self) -> int:
        return super().loaded_bytes + len(self._graphs.replays) + len(self._graphs.bodies)

    def device_memory(self) -> Memory | None:
        return faults.gpu_memory(self.device)

    @contextlib.contextmanager
    def _doing(self, what: str) -> Iterator[None]:
        """Explains any error. It also sets the current GPU, where Triton launches, which each thread has for itself."""
        try:
            with torch.inference_mode(), torch.cuda.device(self.device) if self._on_gpu else np.errstate(all="ignore"):
                yield
        except Exception as error:
            if self.running:
                rows = self.frame.inputs.tokens if self.frame.selected is None else self.frame.selected
                what, self.running = faults.describe(self.running, len(rows)), ()
            if (explained := faults.explain(error, what, self.device, self.dtype)) is error:
                raise
            raise explained from error

    def _free_idle_memory(self) -> None:
        with contextlib.suppress(RuntimeError):  # of a GPU that has failed
            torch.cuda.empty_cache()

    def load(self, limits: Limits) -> None:
        before = self._peak(reset=True)
        with self._doing("loading the weights and the KV cache"):
            super().load(limits)
            self._buffer = StepBuffer(self.footprint, limits, self.device, self.program, self._tiling)
            self._results, self._last_picks = ResultBuffer(limits.tokens, self.device), 0
        if not self._eager and self._capturable():
            with self._doing("capturing CUDA graphs"):
                self._capture()
        if self._checks:
            self._start_feeding()
            self._run_worst_step(limits, before)

    def _start_feeding(self) -> None:
        """If the model allows it, and its kernel passes a test, the engine will plan a step ahead."""
        if self.transport or SAMPLING not in self.kernels or not (feeding := self.footprint.feeding(self.limits)):
            return
        kernel = importlib.import_module(KERNEL_PACKAGE).feed
        buffer, results = self._buffer, self._results
        self._feed = lambda feeds: kernel.run(buffer.words, results.words, feeds, buffer.feed_offsets, feeding.rows)
        with self._doing("the self-test of feeding tokens forward"):
            try:
                check_feeding(buffer, results, self.limits, self._feed)
                self.depth, self.feeding = 2, feeding
            except Exception as error:
                if out_of_memory(error):
                    raise
                notice(
                    "the GPU waits while each step is planned, which is slower: the kernel that feeds tokens forward "
                    f"failed, with {faults.versions()} ({faults.cause(error)}).",
                    REINSTALL,
                )

    def _run_worst_step(self, limits: Limits, before: int) -> None:
        """It comes last, since a capture empties the allocator's cache. What this step takes then stays reserved."""
        with self._doing("the worst-case step of the start-up"):
            super().run_checked(worst_step(limits, self.sampleable, all_drawn=SAMPLING not in self.kernels))
            taken = self._peak() - before
        cache = sum(count * size for count, size in zip(limits.pages, self.footprint.pages, strict=True))
        cache += limits.states * self.program.state_bytes
        if taken > (planned := self.footprint.weights + cache + self.footprint.scratch(limits)):
            notice(
                f"the worst step ran, but took {format_size(taken - planned)} more of the GPU than was planned.",
                "If the GPU is shared, lower gpu_memory_utilization by that much.",
            )

    def _peak(self, reset: bool = False) -> int:
        if not self._on_gpu:
            return 0
        torch.cuda.synchronize(self.device)
        if reset:
            torch.cuda.reset_peak_memory_stats(self.device)
        return torch.cuda.max_memory_reserved(self.device)

    def _capturable(self) -> bool:
        """Whether a step runs with no transfer to or from the host."""
        needed = {it.name for it in map(self.table.match, self._stages) if it and it.plain_needs_host}
        joined = all(op.matrices[0] in self._weights.joined for op in self.program.body if len(op.matrices) > 1)
        return {SAMPLING, *needed} <= self.kernels and joined and self.limits.resident == 1 and not self.program.pools

    def _send_made_up(self, bucket: Bucket, fresh: bool) -> BufferViews:
        """The step that is captured, or one with other sizes and tokens. No two of its rows store different keys."""
        pages = self.limits.pages
        if bucket.decoding:
            count = bucket.rows if fresh else 1
            step = made_up_step([1] * count, Limits(count, count, 1, pages))
        else:
            counts = [1, min(bucket.rows - 1, PAGE)][-self.limits.sequences :] if fresh else [2]
            step = made_up_step(counts, Limits(bucket.rows, self.limits.head_rows, PAGE, pages), own_pages=True, deep=0)
        step.tokens[:] = self.sampleable - 1 if fresh else 0
        return self._buffer.send(step, bucket)

    def _capture(self) -> None:
        buckets = [Bucket(rows) for rows in self.footprint.buckets(self.limits)]
        stateful = (it for it in self._stages if any(op.access in (Access.READS, Access.UPDATES) for op in it))
        if all(it and it.name in self.kernels for it in map(self.table.match, stateful)):  # plain ones read the step
            buckets += [Bucket(rows, decoding=False) for rows in self.footprint.prompt_buckets(self.limits)]
        largest, dtype = max((rows for rows, decoding in buckets if not decoding), default=0), self._weights.dtype
        self._for_head = {
            it: torch.zeros(largest, it.width, dtype=dtype, device=self.device) for it in head_inputs(self.program)
        }
        own = weakref.proxy(self)  # a dropped engine must free the GPU at once
        with progress("capturing CUDA graphs", len(buckets), delay=2, leave=False) as bar:
            for bucket in sorted(buckets, reverse=True):
                held = GpuExecutor._decode if bucket.decoding else GpuExecutor._padded_body
                work = functools.partial(held, own, self._send_made_up(bucket, fresh=False))
                self._graphs.add(bucket, work, functools.partial(self._agree, bucket))
                bar.update()

    def _agree(self, bucket: Bucket, replay: Work, work: Work) -> bool:
        inputs, outcomes = self._send_made_up(bucket, fresh=True), []
        rows = len(inputs.step.picks)
        for run in (replay, work):
            self._results.words[:rows] = -1
            run()
            if not bucket.decoding:
                self._head_after_body(inputs)
            outcomes.append(self._results.words[:rows].view(torch.float32)[:, abi.LOGPROB].cpu().clone())
        return torch.allclose(outcomes[0], outcomes[1], rtol=0, atol=0.05, equal_nan=True)

    def _padded_body(self, inputs: BufferViews) -> None:
        """The work of a graph for prompts. Its results leave the graphs' pool, for buffers that fit the largest."""
        self.run_inputs(inputs)
        for value, kept in self._for_head.items():
            kept[: len(inputs.tokens)].copy_(self.frame[value])
        del self.frame

    def _head_after_body(self, inputs: BufferViews) -> Picked:
        self.frame = self._frame(inputs)
        self.frame.values |= {value: kept[: len(inputs.tokens)] for value, kept in self._for_head.items()}
        return self.run_picks(inputs.step)

    def _decode(self, inputs: BufferViews) -> None:
        """The work of a graph for decoding."""
        self.run_inputs(inputs)
        for first in range(0, len(inputs.picks), self.limits.head_rows):
            self.run_head(inputs.step, slice(first, first + self.limits.head_rows))
            if (logits := self.frame.values.pop(self.program.logits)).shape[1]:
                self._sampler.pick(logits, self.sampleable, inputs, first, self._results.words)
        del self.frame

    def send(self, step: Step, bucket: Bucket | None = None) -> BufferViews:
        inputs = self._buffer.send(step, bucket)
        if isinstance(step, FedStep):
            self._feed(len(step.feeds))
        return inputs

    def submit(self, step: Step) -> "Future[Picked]":
        if not self.feeding:
            return super().submit(step)
        self.check(step)
        if isinstance(step, FedStep):
            step.check_feeds(self.feeding, self._last_picks)
        return RunningStep(self._launch(step))

    def run_checked(self, step: Step) -> Picked:
        return self._launch(step)()

    def _launch(self, step: Step) -> Callable[[], Picked]:
        """Queues all of the step on the GPU. The function that it gives waits for the result."""
        rows, picks, doing = len(step.tokens), step.picks, f"a step of {len(step.tokens)} tokens"
        whole = rows == step.sequences >= len(picks) and picks["top"].max(initial=0) <= abi.MOST_TOP
        bucket = self._graphs.bucket(rows, decoding=True) if whole else None
        if not bucket and len(picks) <= rows and step.sequences <= self.limits.sequences:
            bucket = self._graphs.bucket(rows, decoding=False)
        has_logits, self._last_picks = self.program.logits.width > 0 and not self.program.pools, len(picks)
        with self._doing(doing):
            if bucket:
                self.prepare(step)
                inputs = self.send(step, bucket)
            if bucket and bucket.decoding:
                self._graphs.replay(bucket.rows)
                picked = Picked.blank(picks if has_logits else picks[:0])
            elif bucket:
                self._graphs.replay_body(bucket.rows)
                picked = self._head_after_body(inputs)
            else:
                picked = super().run_checked(step)
            if not (has_logits and SAMPLING in self.kernels and (len(picks) or self.feeding)):
                return lambda: picked
            collect = self._results.fetch(picks, picked)

        def finish() -> Picked:
            with self._doing(doing):
                return collect()

        return finish

    @torch.inference_mode()
    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        if SAMPLING not in self.kernels:
            super().pick(step, picks, picked)
            return
        logits = self.frame.values.pop(self.program.logits)
        self._sampler.pick(logits, self.sampleable, views(self.frame), picks.start, self._results.words)
        self._results.sort_long_tops(logits[:, : self.sampleable], picks.start, step.picks["top"][picks], picked)

    def close(self) -> None:
        for name in ("_graphs", "_buffer", "_results", "_feed", "_for_head"):
            vars(self).pop(name, None)
        super().close()
        self._free_idle_memory()
