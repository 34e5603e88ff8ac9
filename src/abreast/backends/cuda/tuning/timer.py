"""Measures a launch: its time on the GPU, and the registers that it spills."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

Timer = Callable[[Callable[[], None]], float]
"""Runs some work a few times, and gives the microseconds of one run."""

_RUNS, _ENOUGH_MICROSECONDS = 7, 20_000
_HEAD_START = 2_000_000
"""Clock cycles, a millisecond or so, in which the host queues the work. So it is timed as a graph would run it."""
_EVICTING_BYTES = 128 << 20
"""More than an L2 cache. A real step finds no weights there."""


def timer_for(device: torch.device) -> Timer | None:
    return _on_gpu if device.type == "cuda" else None


def _on_gpu(work: Callable[[], None]) -> float:
    times: list[float] = []
    other = torch.zeros(_EVICTING_BYTES // 4, device="cuda")
    while len(times) < _RUNS and sum(times) < _ENOUGH_MICROSECONDS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        torch.cuda._sleep(_HEAD_START)  # type: ignore[no-untyped-call]
        other.sum()
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times)


@contextlib.contextmanager
def spills_of_launches() -> Iterator[list[int]]:
    """The bytes of local memory that a thread takes, for each Triton kernel that is launched meanwhile."""
    from triton import JITFunction

    launch, spills = JITFunction.run, []

    def noted(*arguments: Any, **options: Any) -> Any:
        compiled = launch(*arguments, **options)
        spills.append(4 * (getattr(compiled, "n_spills", None) or 0))
        return compiled

    JITFunction.run = noted
    try:
        yield spills
    finally:
        JITFunction.run = launch
