"""A stand-in for an executor that takes several steps at once."""

import collections
import contextlib
from concurrent.futures import Future

from abreast.backends.base import StateLost
from abreast.scheduler.overlap import Overlap


class Later(Future):
    def __init__(self, pipeline):
        super().__init__()
        self._pipeline = pipeline

    def result(self, timeout=None):
        while not self.done():
            self._pipeline.run_next()
        return super().result()


class Pipeline:
    """Runs each step on a real executor, as late as it can. ``errors`` maps the numbers of steps to what they raise."""

    def __init__(self, executor):
        self._executor, self._load_adapter, self._pending = executor, executor.load_adapter, collections.deque()
        self.steps, self.errors, self.ran, self.most = [], {}, 0, 0

    def submit(self, step):
        self._pending.append((step, Later(self)))
        self.steps.append(step)
        self.most = max(self.most, len(self._pending))
        return self._pending[-1][1]

    def run_next(self):
        error, self.ran = self.errors.get(self.ran), self.ran + 1
        if isinstance(error, KeyboardInterrupt):  # of the wait: the step is still to run
            raise error
        step, future = self._pending.popleft()
        if error is None:
            future.set_result(self._executor.run(step))
            return
        future.set_exception(error)
        if isinstance(error, StateLost):
            self._executor.state_lost = True
            self._pending.clear()

    def load_adapter(self, slot, layers):
        assert not self._pending
        self._load_adapter(slot, layers)


@contextlib.contextmanager
def pipelined(llm, depth):
    engine, pipeline = llm._engine, Pipeline(llm._engine.executor)
    stand_ins = {"depth": depth, "submit": pipeline.submit, "load_adapter": pipeline.load_adapter}
    vars(engine.executor).update(stand_ins)
    engine.scheduler.overlap = Overlap(depth)
    try:
        yield pipeline
        engine.wait(lambda: not engine.busy)
    finally:
        engine.scheduler.overlap = Overlap()
        for name in stand_ins:
            delattr(engine.executor, name)
