"""The torch executor on a GPU: with Triton's kernels in its table, a step buffer and CUDA graphs."""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Collection, Iterator

import numpy as np
import torch

from abreast.backends.base import Limits, Shard
from abreast.backends.cuda import abi, faults, self_test
from abreast.backends.cuda.buffers import BufferViews, ResultBuffer, StepBuffer, views
from abreast.backends.cuda.footprint import GpuFootprint
from abreast.backends.cuda.graphs import Graphs, Work
from abreast.backends.cuda.hardware import tiling_for
from abreast.backends.cuda.toolchain import KERNEL_PACKAGE
from abreast.backends.cuda.tuning.timing import Timing
from abreast.backends.torch.device import gpu_name
from abreast.backends.torch.executor import TorchExecutor
from abreast.backends.torch.table import KERNELS, SAMPLING, KernelTable
from abreast.backends.worst_step import made_up_step, worst_step
from abreast.core.notices import notice, progress
from abreast.core.sizes import format_size
from abreast.core.step import Picked, Step
from abreast.options.config import EngineConfig
from abreast.system.host import Memory

ALL_KERNELS = ("all",)


class GpuExecutor(TorchExecutor):
    """Making one runs the self-test. Loading it captures the graphs, and then checks the memory plan by the worst step.

    With the names of some ``kernels``, or ``ALL_KERNELS``, it runs those and skips both checks.
    """

    footprint: GpuFootprint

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
                kernels = self_test.SelfTest(self, config, self._tiling).choose(self._stages)
            self._free_idle_memory()
        every = {SAMPLING, *(kernel.name for kernel in KERNELS)}
        self.kernels = self.table.chosen = every if kernels is ALL_KERNELS else set(kernels)
        self.footprint.plain_attention = bool(self.program.caches) and "attention" not in self.kernels

        gpu, names = gpu_name(self.device), ", ".join(sorted(self.kernels)) or "nothing"
        how = "deterministic Triton" if config.deterministic else "Triton" if self.kernels else "plain torch"
        arithmetic = f"{self.info.arithmetic} with kernels for {names}{f' on {gpu}' if config.deterministic else ''}"
        self.info = self.info._replace(summary=f"{gpu}, in {self.dtype} with {how}", arithmetic=arithmetic)

    @property
    def loaded_bytes(self) -> int:
        return super().loaded_bytes + len(self._graphs.replays)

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
            size = self.footprint.step_buffer(limits)
            self._buffer = StepBuffer(size, self.device, self.program, self._tiling, limits.context)
            self._results = ResultBuffer(limits.tokens, self.device)
        if not self._eager and self._capturable():
            with self._doing("capturing CUDA graphs"):
                self._capture()
        if self._checks:
            self._run_worst_step(limits, before)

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
        return {SAMPLING, *needed} <= self.kernels and joined and self.limits.resident == 1

    def _send_made_up(self, bucket: int, sequences: int, token: int) -> BufferViews:
        step = made_up_step([1] * sequences, Limits(sequences, sequences, 1, self.limits.pages))
        step.tokens[:] = token
        return self._buffer.send(step, bucket)

    def _capture(self) -> None:
        sizes = self.footprint.buckets(self.limits)
        own = weakref.proxy(self)  # a dropped engine must free the GPU at once
        with progress("capturing CUDA graphs", len(sizes), delay=2, leave=False) as bar:
            for bucket in reversed(sizes):
                work = functools.partial(GpuExecutor._decode, own, self._send_made_up(bucket, 1, 0))
                self._graphs.add(bucket, work, functools.partial(self._agree, bucket))
                bar.update()

    def _agree(self, bucket: int, replay: Work, work: Work) -> bool:
        self._send_made_up(bucket, bucket, self.sampleable - 1)
        outcomes = []
        for run in (replay, work):
            self._results.words[:bucket] = -1
            run()
            outcomes.append(self._results.words[:bucket].view(torch.float32)[:, abi.LOGPROB].cpu().clone())
        return torch.allclose(outcomes[0], outcomes[1], rtol=0, atol=0.05, equal_nan=True)

    def _decode(self, inputs: BufferViews) -> None:
        """The work that a graph holds."""
        self.run_inputs(inputs)
        for first in range(0, len(inputs.picks), self.limits.head_rows):
            self.run_head(inputs.step, slice(first, first + self.limits.head_rows))
            if (logits := self.frame.values.pop(self.program.logits)).shape[1]:
                self._sampler.pick(logits, self.sampleable, inputs, first, self._results.words)
        del self.frame

    def send(self, step: Step) -> BufferViews:
        return self._buffer.send(step)

    def run_checked(self, step: Step) -> Picked:
        rows, picks = len(step.tokens), step.picks
        bucket = self._graphs.bucket(rows) if rows == step.sequences >= len(picks) else 0
        has_logits = self.program.logits.width > 0
        with self._doing(f"a step of {rows} tokens"):
            if bucket and picks["top"].max(initial=0) <= abi.MOST_TOP:
                self.prepare(step)
                self._buffer.send(step, bucket)
                self._graphs.replay(bucket)
                picked = Picked.blank(picks if has_logits else picks[:0])
            else:
                picked = super().run_checked(step)
            if has_logits and len(picks) and SAMPLING in self.kernels:
                self._results.collect(picks, picked)
        return picked

    @torch.inference_mode()
    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        if SAMPLING not in self.kernels:
            super().pick(step, picks, picked)
            return
        logits = self.frame.values.pop(self.program.logits)
        self._sampler.pick(logits, self.sampleable, views(self.frame), picks.start, self._results.words)
        self._results.sort_long_tops(logits[:, : self.sampleable], picks.start, step.picks["top"][picks], picked)

    def close(self) -> None:
        for name in ("_graphs", "_buffer", "_results"):
            vars(self).pop(name, None)
        super().close()
        self._free_idle_memory()
