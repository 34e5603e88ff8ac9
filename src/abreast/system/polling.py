"""Waits that have a deadline. They all read ``clock``, which tests replace."""

import time
from collections.abc import Iterator

clock = time.monotonic


def attempts(seconds: float, pause: float = 0.0) -> Iterator[float]:
    """Yields the time waited so far: at once, and then after each pause until ``seconds`` have passed."""
    began = clock()
    yield 0.0
    while (waited := clock() - began) < seconds:
        time.sleep(pause)
        yield waited
