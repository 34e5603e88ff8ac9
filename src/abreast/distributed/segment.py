"""The memory that the ranks of one host share."""

import os
import sys
import tempfile

SEGMENT = "ABREAST_SEGMENT"
"""The variable in which a launcher names it."""
LAUNCHED = "ABREAST_LAUNCHED"
"""Set by our launcher, with or without a segment."""
ENDED, PRESENT = -1, 1
"""A segment begins with a 64-bit word for each rank: one of these, or 0 until it comes."""


def new_segment() -> int:
    """An empty file for children to inherit. It has no name, so it needs no /dev/shm and cannot outlive them."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("abreast-ranks")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def identify(segment: int) -> str:
    """Tells it from another file that has the same descriptor, in a process that did not inherit it."""
    try:
        status = os.fstat(segment)
    except OSError:
        return ""
    return f"{segment}:{status.st_dev}:{status.st_ino}"


def mark_ended(segment: int, rank: int) -> None:
    """For a launcher: tells the others of a rank that ended, perhaps before it ever came."""
    os.pwrite(segment, ENDED.to_bytes(8, sys.byteorder, signed=True), 8 * rank)
