"""Makes replicas fail at a chosen point."""

import contextlib
import threading

from support.ranks import eventually


def states(llm):
    return [replica.state for replica in llm._engine.replicas]


@contextlib.contextmanager
def killed(llm, index, after_steps, rank=0):
    """Kills a worker once its replica has taken so many steps. It cannot restart until the block ends, and then has."""
    replica, steps, may_restart = llm._engine.replicas[index], [], threading.Event()
    step, start, failures = replica.step, replica.executor.start, replica.failures

    def stepping():
        if len(steps) == after_steps and replica.failures == failures:
            replica.executor._launcher._children[rank].process.kill()
        step()
        steps.extend([None] if replica.stepped else [])

    replica.step, replica.executor.start = stepping, lambda: may_restart.wait() and start()
    try:
        yield
        assert replica.state == "restarting" and replica.failures == failures + 1
    finally:
        may_restart.set()
        eventually(lambda: replica.state != "restarting", 120)
        del replica.step, replica.executor.start
