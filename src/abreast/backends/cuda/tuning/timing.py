"""What tuning found out about one candidate."""

from typing import NamedTuple


class Timing(NamedTuple):
    """Its fields are JSON's types, for the cache on disk and for reports."""

    kernel: str
    shape: str
    """The stage, at the size at which it was timed."""
    candidate: str
    microseconds: float | None
    """None if it has a ``fault``."""
    spills: int = 0
    """The bytes of each thread that did not fit in registers."""
    chosen: bool = False
    fault: str = ""
    """How it failed, or by how much its result was wrong."""
