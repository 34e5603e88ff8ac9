"""Sizes: bytes as people write and read them, and counts that are rounded up or divided."""

import re

MIB = 1 << 20
GIB = 1 << 30
_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\d{1,2})?)\s*(?:([kmgt])(i?))?(b?)")


def parse_size(text: str) -> int:
    """``2GiB`` and ``2G`` are powers of 1024, as in Docker. ``2GB`` is a power of 1000."""
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    if not match:
        raise ValueError(text)
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    return int(float(number) * base ** ("kmgt".index(prefix) + 1 if prefix else 0))


def format_size(size: float) -> str:
    if size >= GIB:
        return f"{size / GIB:.2f} GiB"
    if size >= MIB:
        return f"{size / MIB:.{0 if size >= 10 * MIB else 1}f} MiB"
    return f"{size / 1024:.0f} KiB" if size >= 1024 else f"{size:.0f} bytes"


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def split(count: int, parts: int) -> list[range]:
    """Consecutive ranges that differ in length by at most one."""
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
