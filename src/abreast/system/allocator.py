"""Has glibc's malloc return freed memory to the system. With another C library, these do nothing."""

import ctypes
import sys

from abreast.core.sizes import MIB

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def trim() -> None:
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def keep_little() -> None:
    """By default, each of eight arenas a core learns to keep up to 64 MiB that was freed."""
    if _LIBC and hasattr(_LIBC, "mallopt"):
        for setting, value in ((_ARENA_MAX, 2), (_MMAP_THRESHOLD, MIB), (_TRIM_THRESHOLD, 2 * MIB)):
            _LIBC.mallopt(setting, value)
