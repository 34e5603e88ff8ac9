"""The steps that an executor has been given, and that are not yet committed."""

from collections import deque
from concurrent.futures import Future

from abreast.backends.base import Executor, StateLost
from abreast.core.step import Picked
from abreast.scheduler.batch import Plan


class StepsInFlight:
    """Ctrl-C may cut any method short. The engine then abandons all of them."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._steps: deque[tuple[Plan, Future[Picked]]] = deque()
        self._abandoned: deque[Future[Picked]] = deque()
        """Their results are not wanted, but they may still be running."""

    def __len__(self) -> int:
        return len(self._steps)

    def submit(self, plan: Plan) -> None:
        if self._abandoned:
            self.drain()
        self._steps.append((plan, self._executor.submit(plan.step)))

    def take_oldest(self) -> tuple[Plan, Picked]:
        """Waits for its result."""
        picked = self._steps[0][1].result()
        if self._executor.state_lost:  # perhaps before this step ran
            raise StateLost
        return self._steps.popleft()[0], picked

    def drain(self) -> None:
        """Waits until the executor is between steps."""
        while self._abandoned:
            try:
                self._abandoned[0].result()
            except Exception as error:
                if isinstance(error, StateLost) or not self._abandoned[0].done():  # or else it was raised once already
                    raise
            self._abandoned.popleft()
        for _, future in self._steps:
            future.result()

    def abandon(self, lost: bool) -> None:
        """Steps that were ``lost`` with the executor's state are not waited for."""
        self._abandoned.extend(future for _, future in self._steps)
        self._steps.clear()
        if lost:
            self._abandoned.clear()
