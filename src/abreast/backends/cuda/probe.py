"""Proves each op at the model's own shapes before any weight is loaded: the plain one, then its kernel against it."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from abreast.backends.base import Limits
from abreast.backends.cuda import faults, fusion, toolchain
from abreast.backends.cuda.abi import FEW_ROWS, Tiling
from abreast.backends.cuda.feed import Feed
from abreast.backends.cuda.results import Results
from abreast.backends.cuda.trial import Batch, Trial
from abreast.backends.torch import sample
from abreast.backends.torch.device import out_of_memory
from abreast.backends.worst_step import made_up_step
from abreast.core.errors import AbreastError, BackendError, ConfigError
from abreast.core.notices import notice, progress
from abreast.core.sizes import MIB
from abreast.core.step import EDIT, SAMPLE, Picked
from abreast.program.op import Value
from abreast.program.ops import Attend, Experts, Gather, Linear
from abreast.program.program import Program
from abreast.program.stages import Stage
from abreast.weights.source import QUANTIZED, WeightSource
from abreast.weights.view import Weight

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""As a share of the largest value. The plain ops round more often than the kernels do."""
_NO_KERNELS = "Start with tuned_kernels=False (--no-tuned-kernels), or reinstall torch, which brings its own Triton."


class Disagreement(Exception):
    """A kernel's result is not the plain op's."""


class Probe:
    def __init__(
        self, program: Program, source: WeightSource, device: torch.device, dtype: torch.dtype, tiling: Tiling
    ) -> None:
        self._program, self._source, self._device, self._dtype, self._tiling = program, source, device, dtype, tiling
        self._no_plain: dict[str, AbreastError] = {}
        """The kernels whose plain op fails on this GPU, with that failure."""

    def choose(self, stages: Sequence[Stage], sampleable: int, tuned: bool) -> set[str]:
        """The kernels to run. Raises if an op works in neither form."""
        if self._tiling.fixed and not tuned:
            raise ConfigError("deterministic=True needs the tuned kernels. Leave out one of the two options.")
        fault = toolchain.triton_fault() if tuned else None
        if fault and self._tiling.fixed:
            raise BackendError(f"deterministic=True needs Triton's kernels. {' '.join(fault)}")
        if fault:
            notice(
                f"plain torch ops run instead of the tuned kernels, and are several times slower. {fault[0]}", fault[1]
            )
        distinct = {self._signature(stage): stage for stage in reversed(stages)}.values()
        trials = [(kernel, stage) for stage in distinct if (kernel := fusion.kernel_of(stage, self._source))]
        for kernel, stage in trials:
            self._try_plain(kernel, stage)
        if fault or not tuned:
            for error in self._no_plain.values():
                raise error
            return set()

        chosen = {fusion.SAMPLING, *(kernel for kernel, _ in trials)}
        if not self._tiling.fixed and fusion.MATMUL not in self._no_plain:
            chosen.discard(fusion.MATMUL)
        with progress("compiling and proving kernels", len(trials) + 1, delay=2, leave=False) as bar:
            for kernel, stage in trials:
                if kernel in chosen:
                    self._try_tuned(kernel, stage, chosen)
                bar.update()
            with self._judging(fusion.SAMPLING, "sampling", chosen):
                self._try_sampler(sampleable)
        for kernel, error in self._no_plain.items():
            problem = str(error).removesuffix(faults.OTHER_BUILD)
            notice(
                f"Triton's {kernel} runs in place of torch's, and may be slower. {problem.strip()}", faults.OTHER_BUILD
            )
        return chosen

    def _signature(self, stage: Stage) -> Hashable:
        """Equal for the same stage of other layers."""

        def shape(field: object) -> Hashable:
            if isinstance(field, Weight):
                dtype = self._source.dtype(field)
                grouping = self._source.grouping(field) if dtype in QUANTIZED else None
                return len(field.rows), field.columns, grouping and (dtype, *grouping[:3], bool(grouping.order))
            if isinstance(field, Value):
                return replace(field, id=0)
            return tuple(map(shape, field)) if isinstance(field, tuple) else repr(field)

        return tuple((type(op), *(shape(it) for name, it in vars(op).items() if name != "layer")) for op in stage)

    def _batches(self, stage: Stage) -> list[Batch]:
        """One for each way in which its kernel is launched."""
        op = stage[0]
        if isinstance(op, Attend):
            return [Batch(1, 1), Batch(self._tiling.processors + 1, 1), Batch(2, 37)]
        few = max(1, FEW_ROWS * len(op.matrices) // op.out.depth) if isinstance(op, Experts) else FEW_ROWS
        return [Batch(1, 1), Batch(1, few), Batch(1, few + 21)] if isinstance(op, Linear | Experts) else [Batch(1, 3)]

    def _trial(self, stage: Stage, device: torch.device | None = None) -> Trial:
        return Trial(stage, self._program, self._source, device or self._device, self._dtype)

    def _try_plain(self, kernel: str, stage: Stage) -> None:
        rows = 1
        try:
            trial = self._trial(stage)
            for batch in self._batches(stage):
                rows = batch.sequences * batch.tokens
                trial.run(batch, None)
        except Exception as error:
            explained = faults.explain(error, faults.describe(stage, rows), self._device, self._dtype)
            if out_of_memory(error) or not self._alive():
                raise explained from error
            self._no_plain.setdefault(kernel, explained)

    def _try_tuned(self, kernel: str, stage: Stage, chosen: set[str]) -> None:
        trial = self._trial(stage)
        reference = self._trial(stage, torch.device("cpu")) if kernel in self._no_plain else trial
        for batch in self._batches(stage):
            if kernel in chosen:
                with self._judging(kernel, faults.describe(stage, batch.sequences * batch.tokens), chosen):
                    self._compare(trial.run(batch, self._tiling), reference.run(batch, None))

    def _compare(self, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        for got, wanted in zip(results, expected, strict=True):
            wanted = wanted.to(got.device).float()
            error, largest = (got.float() - wanted).abs().max().item(), wanted.abs().max().item()
            if not error <= got.is_floating_point() * _TOLERANCE[self._dtype] * largest:
                raise Disagreement(f"it is off by {error:.3g}, in values of up to {largest:.3g}")

    def _try_sampler(self, sampleable: int) -> None:
        """A few tokens stand far above the rest, so that rounding cannot move a draw."""
        from abreast.backends.cuda.tuned import pick

        last = self._program.head[-1]
        rng = np.random.default_rng(0)
        values = rng.standard_normal((4, last.width if isinstance(last, Gather) else self._program.logits.width))
        peaks = rng.permutation(sampleable)[:4]
        values[:, peaks] = [30, 29.5, 29, 28.5][: len(peaks)]
        step = made_up_step([4], Limits(4, 4, 4, 1))
        picks = step.picks
        picks["target"], picks["top"], picks["noise"] = [SAMPLE] * 3 + [0], min(2, sampleable), 0.7
        picks["temperature"], picks["top_k"], picks["top_p"] = [0, 1, 1, 0], [0, 0, 3, 0], [1, 1, 0.7, 1]
        picks["edits"][0] = 1
        step = replace(step, edits=np.array([(peaks[0], 0, 2, 1)], EDIT))
        logits, results = torch.from_numpy(values).to(self._device, self._dtype), Results(4, self._device)
        got, expected = Picked.blank(picks), Picked.blank(picks)
        pick(logits, sampleable, Feed(MIB, self._device, 1, self._tiling).send(step), 0, results.words)
        results.collect(picks, got)
        sample.pick(logits, sampleable, step, slice(0, 4), expected)
        records = [each.records(0, 4, min(2, sampleable)) for each in (got, expected)]
        for name in records[0].dtype.names or ():
            self._compare(*([torch.from_numpy(each[name].copy())] for each in records))

    @contextlib.contextmanager
    def _judging(self, kernel: str, doing: str, chosen: set[str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            where = self._device, self._dtype
            if out_of_memory(error) or not self._alive():
                raise faults.explain(error, f"the {kernel} kernel, for {doing},", *where, _NO_KERNELS) from error
            if kernel in self._no_plain:
                raise self._no_plain[kernel] from error
            if self._tiling.fixed:
                fix = f"Leave out deterministic, which needs that kernel. {toolchain.REINSTALL}"
                raise faults.explain(error, f"the {kernel} kernel, for {doing},", *where, fix) from error
            chosen.discard(kernel)
            notice(
                f"the {kernel} kernel is off, and the plain op runs instead, which is slower: it failed for {doing}, "
                f"with {faults.versions()} ({faults.cause(error)}).",
                toolchain.REINSTALL,
            )

    def _alive(self) -> bool:
        """An illegal address, for one, leaves the GPU unusable for the rest of the process."""
        try:
            return bool(torch.ones(1, device=self._device).add(1).item() == 2)
        except Exception:
            return False
