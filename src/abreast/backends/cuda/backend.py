"""Runs a program on a GPU."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from abreast.backends.base import Limits
from abreast.backends.cuda import abi, faults, fusion
from abreast.backends.cuda.feed import Fed, Feed
from abreast.backends.cuda.graphs import Graphs, Work
from abreast.backends.cuda.probe import Probe
from abreast.backends.cuda.results import Results
from abreast.backends.cuda.sizes import GpuSizes, buckets
from abreast.backends.cuda.wishes import Wishes
from abreast.backends.torch import attention
from abreast.backends.torch.backend import TorchBackend
from abreast.backends.torch.device import gpu_name
from abreast.backends.torch.ops import Frame
from abreast.backends.worst_step import made_up_step, worst_step
from abreast.core.notices import notice, progress
from abreast.core.sizes import format_size
from abreast.core.step import Picked, Step
from abreast.program.op import Op
from abreast.program.ops import Attend, Experts
from abreast.program.stages import Stage
from abreast.system.host import Memory

_INTERPRETED_PROCESSORS = 4


class GpuBackend(TorchBackend):
    """Making one proves its kernels. Loading it captures the graphs, and then proves the plan by the worst step."""

    _sizes: GpuSizes

    def __init__(self, *arguments: Any, wishes: Wishes) -> None:
        self._wishes = wishes
        super().__init__(*arguments)
        self._on_gpu = self._device.type == "cuda"
        processors = _INTERPRETED_PROCESSORS
        if self._on_gpu:
            processors = torch.cuda.get_device_properties(self._device).multi_processor_count
        self._tiling = abi.Tiling(wishes.deterministic, processors)
        self._stages = [stage for stage, _ in self._body + self._head]
        self._graphs = Graphs(self._device)
        with self._doing("the start-up probe"):
            probe = Probe(self.program, self.source, self._device, self._dtype, self._tiling)
            self.kernels = probe.choose(self._stages, self.sampleable, wishes.tuned)
        self._free_idle_memory()
        self._tuned = {id(stage) for stage in self._stages if fusion.kernel_of(stage, self.source) in self.kernels}
        if self.kernels:
            from abreast.backends.cuda import tuned

            self._triton = tuned

    def _group(self, ops: Sequence[Op]) -> list[Stage]:
        return fusion.fuse(ops, self.source)

    def _measure(self) -> GpuSizes:
        return GpuSizes(self.program, self.source, self._dtype.itemsize, self._wishes.graphs)

    @property
    def summary(self) -> str:
        how = "deterministic Triton" if self._wishes.deterministic else "Triton" if self.kernels else "plain torch"
        return f"{gpu_name(self._device)}, in {self._dtype_name} with {how}"

    @property
    def arithmetic(self) -> str:
        gpu = f" on {gpu_name(self._device)}" * self._wishes.deterministic
        return f"{super().arithmetic} with kernels for {', '.join(sorted(self.kernels)) or 'nothing'}{gpu}"

    @property
    def loaded_bytes(self) -> int:
        return super().loaded_bytes + len(self._graphs)

    def device_memory(self) -> Memory | None:
        return faults.gpu_memory(self._device)

    @contextlib.contextmanager
    def _doing(self, what: str) -> Iterator[None]:
        """Triton launches on the current GPU, which each thread has for itself."""
        try:
            with (
                torch.inference_mode(),
                torch.cuda.device(self._device) if self._on_gpu else np.errstate(all="ignore"),
            ):
                yield
        except Exception as error:
            if (explained := faults.explain(error, what, self._device, self._dtype)) is error:
                raise
            raise explained from error

    def _free_idle_memory(self) -> None:
        if self._device.type == "cuda":
            with contextlib.suppress(RuntimeError):  # of a GPU that has failed
                torch.cuda.empty_cache()

    def load(self, limits: Limits) -> None:
        before = self._peak(anew=True)
        with self._doing("loading the weights and the cache"):
            self._allocate(limits, [slab for stage in self._stages for slab in fusion.slabs(stage)])
            self._cache[:, :, 0] = 0  # padding reads the null page
            self._feed = Feed(self._sizes.feed(limits), self._device, self._sizes.group, self._tiling)
            self._results = Results(limits.tokens, self._device)
        if self._wishes.graphs and self._capturable():
            with self._doing("capturing CUDA graphs"):
                self._capture()
        self._prove(limits, before)

    def _prove(self, limits: Limits, before: int) -> None:
        """Last, since a capture empties the allocator's cache. What this step takes then stays ours."""
        with self._doing("the worst-case step of the start-up"):
            super()._run(worst_step(limits, self.sampleable, all_drawn=fusion.SAMPLING not in self.kernels))
            taken = self._peak() - before
        planned = self.weight_bytes() + limits.pages * self.page_bytes() + self.scratch_bytes(limits)
        if taken > planned:
            notice(
                f"the worst step ran, but took {format_size(taken - planned)} more of the GPU than was planned.",
                "If the GPU is shared, lower gpu_memory_utilization by that much.",
            )

    def _peak(self, anew: bool = False) -> int:
        if not self._on_gpu:
            return 0
        torch.cuda.synchronize(self._device)
        if anew:
            torch.cuda.reset_peak_memory_stats(self._device)
        return torch.cuda.max_memory_reserved(self._device)

    def _capturable(self) -> bool:
        """Whether a step runs without a word from the host."""
        body = self.program.body
        layers = [op for op in body if isinstance(op, Experts)]
        needed = {fusion.SAMPLING, *(fusion.EXPERTS for _ in layers)}
        needed |= {fusion.ATTENTION for op in body if isinstance(op, Attend)}
        whole = all(self._weights.slab(op.matrices[0]) is not None for op in layers)
        return needed <= self.kernels and whole and self.limits.resident == 1

    def _capture(self) -> None:
        sizes, own = buckets(self.limits), weakref.proxy(self)  # a dropped engine must free the GPU at once
        with progress("capturing CUDA graphs", len(sizes), delay=2, leave=False) as bar:
            for bucket in reversed(sizes):
                fed = self._feed.send(made_up_step([1], Limits(1, 1, 1, 1)), bucket)
                work = functools.partial(GpuBackend._decode, own, fed)
                self._graphs.add(bucket, work, functools.partial(self._agree, bucket))
                bar.update()

    def _agree(self, bucket: int, replay: Work, work: Work) -> bool:
        step = made_up_step([1] * bucket, Limits(bucket, bucket, 1, 1))
        step.tokens[:] = self.sampleable - 1
        self._feed.send(step, bucket)
        outcomes = []
        for run in (replay, work):
            self._results.words[:bucket] = -1
            run()
            outcomes.append(self._results.words[:bucket].view(torch.float32)[:, abi.LOGPROB].cpu().clone())
        return torch.allclose(outcomes[0], outcomes[1], rtol=0, atol=0.05, equal_nan=True)

    def _run(self, step: Step) -> Picked:
        rows, picks = len(step.tokens), step.picks
        bucket = self._graphs.bucket(rows) if rows == len(step.tables) >= len(picks) else 0
        has_logits = self.program.logits.width > 0
        with self._doing(f"a step of {rows} tokens"):
            if bucket and picks["top"].max(initial=0) <= abi.MOST_TOP:
                self._copy_pages(step)
                self._feed.send(step, bucket)
                self._graphs.replay(bucket)
                picked = Picked.blank(picks if has_logits else picks[:0])
            else:
                picked = super()._run(step)
            if has_logits and len(picks) and fusion.SAMPLING in self.kernels:
                self._results.collect(picks, picked)
        return picked

    def _decode(self, fed: Fed) -> None:
        self._run_body(fed, [])
        for first in range(0, len(fed.draws), self.limits.head_rows):
            self._run_head(slice(first, first + self.limits.head_rows))
            if (logits := self._frame.values.pop(self.program.logits)).shape[1]:
                self._triton.pick(logits, self.sampleable, fed, first, self._results.words)
        del self._frame

    def _run_stage(self, stage: Stage) -> None:
        try:
            if id(stage) in self._tuned:
                self._triton.run_tuned(stage, self._frame, self._weights, self._cache, self._fed, self._tiling)
            else:
                super()._run_stage(stage)
        except Exception as error:
            doing = faults.describe(
                stage, len(self._fed.tokens if self._frame.selected is None else self._frame.selected)
            )
            if (explained := faults.explain(error, doing, self._device, self._dtype)) is error:
                raise
            raise explained from error

    def run_body(self, step: Step) -> None:
        self._copy_pages(step)
        tuned = fusion.ATTENTION in self.kernels
        pieces = [] if tuned else attention.pieces(step, self._sizes.query_heads, self._device)
        self._run_body(self._feed.send(step), pieces)

    def _run_body(self, fed: Fed, pieces: list[attention.Piece]) -> None:
        self._fed = fed
        self._frame = Frame(fed.tokens, fed.positions, fed.slots, pieces, self.transport, self._frequencies)
        self._walk(self._body)

    def run_head(self, step: Step, picks: slice) -> None:
        self._run_head(picks)

    def _run_head(self, picks: slice) -> None:
        self._frame.selected = self._fed.draws[picks, 0]
        self._walk(self._head)

    @torch.inference_mode()
    def pick(self, step: Step, picks: slice, picked: Picked) -> None:
        if fusion.SAMPLING not in self.kernels:
            super().pick(step, picks, picked)
            return
        logits = self._frame.values.pop(self.program.logits)
        self._triton.pick(logits, self.sampleable, self._fed, picks.start, self._results.words)
        self._results.sort_long_tops(logits[:, : self.sampleable], picks.start, step.picks["top"][picks], picked)

    def close(self) -> None:
        for name in ("_graphs", "_feed", "_fed", "_results"):
            vars(self).pop(name, None)
        super().close()
        self._free_idle_memory()
