"""Rotary position embeddings: the frequencies of each scaling."""

import math
from dataclasses import dataclass

import numpy as np

from abreast.core.step import Array


@dataclass(frozen=True)
class Rotation:
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of a head's columns."""
    gain: float = 1.0

    @property
    def head_dim(self) -> int:
        return 2 * len(self.frequencies)


def plain_frequencies(head_dim: int, theta: float) -> Array:
    """Rounded to float32 at the points where transformers rounds, since far positions magnify the last bit."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    return np.float32(1) / (theta ** exponents.astype(np.float64)).astype(np.float32)


def _blend(frequencies: Array, factor: float, slowed: Array, gain: float = 1.0) -> Rotation:
    """Each frequency moves towards itself over ``factor``, by its share in ``slowed``."""
    share = np.clip(slowed, 0, 1)
    mixed = frequencies * (1 - share) + frequencies / factor * share
    return Rotation(tuple(mixed.astype(np.float32).tolist()), gain)


def linear(head_dim: int, theta: float, factor: float = 1.0) -> Rotation:
    return _blend(plain_frequencies(head_dim, theta), factor, np.ones(head_dim // 2))


def llama3(head_dim: int, theta: float, factor: float, trained: int, low: float, high: float) -> Rotation:
    """Slows the pairs that make under ``low`` turns in the trained context, and keeps those over ``high``."""
    frequencies = plain_frequencies(head_dim, theta)
    turns = frequencies.astype(np.float64) * trained / math.tau
    return _blend(frequencies, factor, (high - turns) / max(high - low, 1e-9))


def yarn(
    head_dim: int, theta: float, factor: float, trained: int, slow: float, fast: float, gain: float, truncate: bool
) -> Rotation:
    """Like llama3, but the blend is linear in the pair's index (Peng et al., 2023)."""
    first, last = (head_dim / 2 * math.log(trained / (turns * math.tau), theta) for turns in (fast, slow))
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    ramp = (np.arange(head_dim // 2) - first) / (last - first or 1e-3)
    return _blend(plain_frequencies(head_dim, theta), factor, ramp, gain)
