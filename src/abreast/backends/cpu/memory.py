"""Page-aligned, zeroed memory that becomes resident only as it is touched, and goes back to the system when freed."""

import contextlib
import mmap

import numpy as np

from abreast.backends.cpu import abi
from abreast.core.errors import MemoryPlanError
from abreast.core.sizes import MIB, format_size, round_up
from abreast.core.step import Array

_HUGE_PAGE = 2 * MIB


def allocated_size(size: int) -> int:
    return round_up(max(size, 1), _HUGE_PAGE if size > 4 * _HUGE_PAGE else mmap.PAGESIZE)


def allocate(size: int) -> Array:
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        region = mmap.mmap(-1, allocated_size(size), **private)
    except OSError as error:
        raise MemoryPlanError(
            f"The system refused {format_size(size)} of memory ({error.strerror}). Raise the limit on address space "
            "(ulimit -v), or ask for less with kv_cache_memory_bytes."
        ) from None
    return np.frombuffer(in_huge_pages(region), np.uint8)[:size]


def in_huge_pages(region: mmap.mmap) -> mmap.mmap:
    """If the system has them. Reading is then a few percent faster."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    return region


def row_floats(width: int) -> int:
    """Kernels may run a vector past a row's end. The odd cache line also spreads rows over the cache's sets."""
    return round_up(width, abi.UNIT) + abi.LANES


def address(array: Array) -> int:
    return array.ctypes.data
