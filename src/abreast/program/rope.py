"""Rotary position embeddings: the frequencies of each scaling."""

import math
from dataclasses import dataclass

import numpy as np

from abreast.core.step import Array


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of the columns that are rotated."""
    gain: float = 1.0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def __str__(self) -> str:
        """Short, for a printed program. The repr must stay whole, since ranks compare their programs by it."""
        return f"Rotation(width={self.width})"


def plain_frequencies(width: int, theta: float) -> Array:
    """Rounded to float32 at the points where transformers rounds, since far positions magnify the last bit."""
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    return np.float32(1) / (theta ** exponents.astype(np.float64)).astype(np.float32)


def _blend(frequencies: Array, factor: float, slowed: Array, gain: float = 1.0) -> Rotation:
    """Each frequency moves towards itself over ``factor``, by its share in ``slowed``."""
    share = np.clip(slowed, 0, 1)
    mixed = frequencies * (1 - share) + frequencies / factor * share
    return Rotation(tuple(mixed.astype(np.float32).tolist()), gain)


def linear(width: int, theta: float, factor: float = 1.0) -> Rotation:
    return _blend(plain_frequencies(width, theta), factor, np.ones(width // 2))


def llama3(width: int, theta: float, factor: float, trained: int, low: float, high: float) -> Rotation:
    """Slows the pairs that make under ``low`` turns in the trained context, and keeps those over ``high``."""
    frequencies = plain_frequencies(width, theta)
    turns = frequencies.astype(np.float64) * trained / math.tau
    return _blend(frequencies, factor, (high - turns) / max(high - low, 1e-9))


def yarn(
    width: int, theta: float, factor: float, trained: int, slow: float, fast: float, gain: float, truncate: bool
) -> Rotation:
    """Like llama3, but the blend is linear in the pair's index (Peng et al., 2023)."""
    first, last = (width / 2 * math.log(trained / (turns * math.tau), theta) for turns in (fast, slow))
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    ramp = (np.arange(width // 2) - first) / (last - first or 1e-3)
    return _blend(plain_frequencies(width, theta), factor, ramp, gain)
