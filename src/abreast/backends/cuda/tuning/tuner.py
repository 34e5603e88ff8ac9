"""For each distinct stage and size class, chooses among the plain ops, the Triton kernel and that kernel's variants."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from abreast.backends.cuda import faults
from abreast.backends.cuda.self_test import TOLERANCE, SelfTest
from abreast.backends.cuda.tuning import timer
from abreast.backends.cuda.tuning.cache import TimingCache
from abreast.backends.cuda.tuning.sizes import Choice, Size, by_size, sizes_of
from abreast.backends.cuda.tuning.timing import Timing
from abreast.backends.cuda.tuning.trial import Trial, stop_at
from abreast.backends.self_test import Disagreement, distinct, signature
from abreast.backends.torch.device import gpu_name, out_of_memory
from abreast.backends.torch.table import MATMUL, Kernel, Variant, plain_launch
from abreast.core.notices import notice, progress
from abreast.options.config import EngineConfig
from abreast.program.op import Access, Value
from abreast.program.ops import BETWEEN_RANKS, Route
from abreast.program.stages import Stage

if TYPE_CHECKING:
    from abreast.backends.cuda.executor import GpuExecutor

TRITON, PLAIN = "Triton", "plain torch"
Candidates = dict[str, Variant]
_NO_TUNING = "Start with max_tuning_seconds=0, which runs the default kernels."


def tune(real: "GpuExecutor", test: SelfTest, config: EngineConfig, stages: Sequence[Stage], kernels: set[str]) -> None:
    """Fills the executor's ``timings`` and its table's ``tuned``. A kernel that proves wrong leaves ``kernels``.

    With ``deterministic`` nothing is timed, since tiles and splits decide the order of sums.
    """
    if kernels and config.max_tuning_seconds and not config.deterministic and (measure := timer.timer_for(real.device)):
        _Tuner(real, test, config, kernels, measure).run(stages)


def _with_winners(timings: Sequence[Timing], candidates: Candidates) -> list[Timing]:
    """The fastest that is right, and the fastest that a graph can hold. One that spills wins only if all do."""
    right = sorted((it for it in timings if not it.fault), key=lambda it: (it.spills > 0, it.microseconds))
    capturable = [it for it in right if not candidates[it.candidate].needs_host]
    return [it._replace(chosen=bool(capturable) and it in (right[0], capturable[0])) for it in timings]


def _routing_inputs(stages: Sequence[Stage]) -> Iterator[Stage]:
    """The stages that each rank runs for itself on the way to a routing. Ranks that round otherwise route otherwise."""
    needed: set[Value] = set()
    for stage in reversed(stages):
        if isinstance(stage[0], BETWEEN_RANKS):  # all ranks get the same bits from it
            continue
        if any(isinstance(op, Route) or op.output in needed for op in stage):
            needed.update(value for op in stage for value in op.inputs)
            yield stage


class _Tuner:
    def __init__(
        self, real: "GpuExecutor", test: SelfTest, config: EngineConfig, kernels: set[str], measure: timer.Timer
    ) -> None:
        self._real, self._test, self._config, self._kernels, self._measure = real, test, config, kernels, measure
        self._cache = TimingCache(f"{gpu_name(real.device)}, with {faults.versions()}")
        self._seconds = config.max_tuning_seconds
        self._untimed: Counter[str] = Counter()
        """The cases that run their default, by the reason."""

    def run(self, stages: Sequence[Stage]) -> None:
        real, tuned = self._real, dict[Hashable, tuple[str, Callable[..., None]]]()
        alike = _routing_inputs(stages) if self._config.tensor_parallel_size > 1 else ()
        fixed = {signature(stage, real.source) for stage in alike}
        stages = [it for it in distinct(stages, real.source) if signature(it, real.source) not in fixed]
        # Those that take most of a step come first, in case the time runs out.
        stages.sort(key=lambda stage: not any(op.matrices or op.access is Access.READS for op in stage))
        with progress("tuning kernels", len(stages), delay=2, leave=False) as bar, contextlib.ExitStack() as stack:
            stack.callback(self._cache.save)
            for stage in stages:
                if (kernel := real.table.match(stage)) and kernel.name in {*self._kernels, MATMUL}:
                    sizes = sizes_of(stage, real.program, self._config, self._test.tiling.itemsize)
                    with self._test.disabling_on_failure(kernel.name, self._kernels):
                        choices = [self._choice(stage, kernel, size) for size in sizes]
                        tuned[signature(stage, real.source)] = kernel.name, by_size(choices)
                bar.update()
        real.table.tuned = {key: launch for key, (name, launch) in tuned.items() if name in {*self._kernels, MATMUL}}
        for reason, count in self._untimed.items():
            notice(f"{count} of the kernels' cases are not tuned, and run their defaults: {reason}.")

    def _choice(self, stage: Stage, kernel: Kernel, size: Size) -> Choice:
        """Raises if nothing is right that a graph can hold."""
        needs_host = kernel.plain_needs_host or any(op.access in (Access.READS, Access.UPDATES) for op in stage)
        # The first that runs is what the others must agree with. Routings cannot be compared, since scores may tie.
        candidates = {} if isinstance(stage[0], Route) else {PLAIN: Variant(plain_launch(stage), needs_host)}
        candidates[TRITON] = Variant(kernel.launch)
        default = TRITON if kernel.name in self._kernels else PLAIN
        case = repr((signature(stage, self._real.source), size[:2], self._real.dtype, self._test.tiling))
        timings = self._cache.get(case)
        if [it.candidate for it in timings if it.chosen] != [default]:
            try:
                timings = self._timings(stage, kernel, size, candidates, timings)
            except Exception as error:
                self._raise_if_gpu_failed(error, "the kernels")
                self._untimed[str(error) if isinstance(error, TimeoutError) else faults.cause(error)] += 1
                return Choice(size, candidates[default], candidates[default])
        self._real.timings += timings
        if not (winners := [candidates[it.candidate] for it in timings if it.chosen]):
            raise Disagreement(next(it.fault for it in timings if it.candidate == TRITON))
        self._cache.put(case, timings)
        winners.sort(key=lambda variant: not variant.needs_host)
        return Choice(size, winners[0], winners[-1])

    def _timings(
        self, stage: Stage, kernel: Kernel, size: Size, candidates: Candidates, known: list[Timing]
    ) -> list[Timing]:
        """Adds the kernel's variants to the candidates. An earlier start's timings stand if its winners are right."""
        began, test = monotonic(), self._test
        if not known:
            self._check_time(began)
        executor = test.executor(test.case(stage), {kernel.name, *self._kernels})
        stop_at(executor, stage)
        with test.loaded(executor, stage, [size.batch], size.context) as steps:
            trial = Trial(executor, next(steps), TOLERANCE[self._real.dtype])
            candidates |= kernel.variants(trial.frame, *trial.stage)
            if [it.candidate for it in known] == list(candidates) and self._still_right(trial, candidates, known):
                return known
            shape, timings = f"{test.doing} up to token {size.context}" if stage[0].state else test.doing, []
            try:
                for name, variant in candidates.items():
                    self._check_time(began)
                    spills, work, fault = self._check(trial, name, variant)
                    microseconds = round(float(self._measure(work)), 2) if work else None
                    timings.append(Timing(kernel.name, shape, name, microseconds, spills, fault=fault))
            finally:
                self._seconds -= monotonic() - began
        return _with_winners(timings, candidates)

    def _check_time(self, began: float) -> None:
        if monotonic() - began >= self._seconds:
            limit = self._config.max_tuning_seconds
            raise TimeoutError(f"max_tuning_seconds ({limit:g}) ran out. The next start goes on with them")

    def _still_right(self, trial: Trial, candidates: Candidates, known: list[Timing]) -> bool:
        """This also compiles the winners."""
        if not all((it.microseconds is None) == bool(it.fault) for it in known):
            return False
        tested = [it.candidate for it in known if it.chosen or (it.candidate == PLAIN and not it.fault)]
        sound = any(it.chosen for it in known) and known == _with_winners(known, candidates)
        return sound and all(self._check(trial, name, candidates[name])[1] for name in tested)

    def _check(self, trial: Trial, name: str, variant: Variant) -> tuple[int, Callable[[], None] | None, str]:
        """A candidate that fails only loses. A shortage of memory says nothing about it, and ends the case."""
        try:
            return *trial.check(variant), ""
        except Exception as error:
            self._raise_if_gpu_failed(error, name)
            if out_of_memory(error):
                raise
            return 0, None, faults.cause(error)

    def _raise_if_gpu_failed(self, error: Exception, what: str) -> None:
        if not self._test.gpu_responds():
            doing = f"tuning {what}, for {self._test.doing},"
            raise faults.explain(error, doing, self._real.device, self._real.dtype, _NO_TUNING) from None
