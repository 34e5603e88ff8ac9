"""A stage's made-up inputs at one size, on which its candidates are tested and timed."""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from abreast.backends.cuda.tuning import timer
from abreast.backends.self_test import check_error, signature
from abreast.backends.torch.executor import TorchExecutor
from abreast.backends.torch.ops import Frame
from abreast.backends.torch.table import Variant
from abreast.core.step import Step
from abreast.program.op import Access, Op, Routing
from abreast.program.stages import Stage


class _Reached(Exception):
    """Ends the step at the stage, with its frame and ops."""


def _stop(frame: Frame, *stage: Op) -> None:
    raise _Reached(frame, stage)


def stop_at(executor: TorchExecutor, stage: Stage) -> None:
    """For an executor of the stage's self-test case, before it is loaded."""
    executor.table.tuned[signature(stage, executor.source)] = _stop


class Trial:
    """Runs the ops that lead up to the stage. Every candidate then starts from the same values and state."""

    frame: Frame
    stage: Stage

    def __init__(self, executor: TorchExecutor, step: Step, tolerance: float) -> None:
        try:
            executor.run_body(step)
        except _Reached as reached:
            self.frame, self.stage = reached.args
        ops, own = executor.program.ops, {id(op) for op in self.stage}
        read = {value for op in ops if id(op) not in own for value in op.inputs if not isinstance(value, Routing)}
        self._outputs = [op.output for op in self.stage if op.output and op.output in read]
        self._state = [state[1:] for state in executor.states.values()]
        self._state += executor.caches.values() if any(op.access is Access.WRITES for op in self.stage) else ()
        self._before, self._tolerance = [tensor.clone() for tensor in self._state], tolerance
        self._expected: list[Tensor] | None = None

    def check(self, variant: Variant) -> tuple[int, Callable[[], None]]:
        """Raises unless it agrees with the first that ran. Gives the bytes that it spills, and its work to time."""
        for tensor, before in zip(self._state, self._before, strict=True):
            tensor.copy_(before)
        values = {name: it.clone() if isinstance(it, Tensor) else it for name, it in self.frame.values.items()}
        frame = replace(self.frame, values=values, memo={})  # some stages add to an input in place
        work = functools.partial(variant.launch, frame, *self.stage)
        with timer.spills_of_launches() as spills:
            work()
        results = [frame[value] for value in self._outputs] + self._state
        self._expected = self._expected or [tensor.clone() for tensor in results]
        for got, wanted in zip(results, self._expected, strict=True):
            error, largest = (it.abs().max().item() for it in (got - wanted, wanted))
            check_error(error, largest, self._tolerance)
        return max(spills, default=0), work
