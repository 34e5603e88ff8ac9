"""Rotary position embeddings: the frequencies of each scaling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from abreast.core.step import Array


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of the columns that are rotated."""
    gain: float = 1.0
    paired: bool = False
    """Pair i is columns 2i and 2i + 1. Otherwise it is columns i and i + width / 2."""
    ramp: tuple[float, int] | None = None
    """For queries: with (beta, period), the gain at position p grows by 1 + beta * ln(1 + p // period)."""

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def halves(self) -> tuple[slice, slice]:
        """The columns of a head that hold the first of each pair, and the second."""
        if self.paired:
            return slice(0, self.width, 2), slice(1, self.width, 2)
        return slice(0, self.width // 2), slice(self.width // 2, self.width)

    def gains(self, positions: Array) -> Array:
        beta, period = self.ramp or (0.0, 1)
        return np.asarray(self.gain * (1 + beta * np.log1p(positions.astype(np.int64) // period)))

    def apply(self, heads: Array, positions: Array) -> Array:
        """The definition. ``heads`` is by tokens, heads and columns."""
        heads, positions, (real, imaginary) = np.array(heads), positions[:, None, None], self.halves
        turns = np.exp(1j * positions * np.array(self.frequencies)) * self.gains(positions)
        pairs = (heads[..., real] + 1j * heads[..., imaginary]) * turns
        heads[..., real], heads[..., imaginary] = pairs.real, pairs.imag
        return heads

    def __str__(self) -> str:
        """Short, for a printed program. The repr must stay whole, since ranks compare their programs by it."""
        return f"Rotation(width={self.width})"


def plain_frequencies(width: int, theta: float, divisors: Sequence[float] | float = 1.0) -> Array:
    """Rounded to float32 at the points where transformers rounds, since far positions magnify the last bit."""
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    powers = (theta ** exponents.astype(np.float64)).astype(np.float32)
    return np.float32(1) / (np.array(divisors, np.float32) * powers)


def _blend(frequencies: Array, factor: float, slowed: Array, gain: float = 1.0) -> Rotation:
    """Each frequency moves towards itself over ``factor``, by its share in ``slowed``."""
    share = np.clip(slowed, 0, 1)
    mixed = frequencies * (1 - share) + frequencies / factor * share
    return Rotation(tuple(mixed.astype(np.float32).tolist()), gain)


def linear(width: int, theta: float, factor: float = 1.0) -> Rotation:
    return _blend(plain_frequencies(width, theta), factor, np.ones(width // 2))


def proportional(width: int, theta: float, factor: float, turning: int) -> Rotation:
    """Only the first ``turning`` pairs turn. Unlike in partial RoPE, they are paired and spaced as in a whole head."""
    frequencies = linear(width, theta, factor).frequencies
    return Rotation(frequencies[:turning] + (0.0,) * (width // 2 - turning))


def longrope(width: int, theta: float, factors: Sequence[float], gain: float) -> Rotation:
    """Each pair is slowed by a factor of its own (Ding et al., 2024)."""
    return Rotation(tuple(plain_frequencies(width, theta, factors).tolist()), gain)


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
