"""What the codes of each quantized type stand for. Every backend's kernels are made from these descriptions.

A row's inputs lie in groups, and a group may be cut into steps. Then

    weight = scale * unit * multiplier * level[code] - minimum * zero

where ``scale`` and ``minimum`` are floats of the group, and ``multiplier`` and ``zero`` small integers of the step.
What a format lacks drops out. ``source.dequantize`` is this in NumPy.
"""

import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from abreast.core.step import Array


@dataclass(frozen=True)
class Format:
    bits: int
    scales: Literal["word", "f16", "bf16", "exponent"]
    """How a scale is held. An "exponent" is that byte of a float32.

    A "word" has the group's zero too, and the minimum is the scale times ``Grouping.zero_step``.
    """
    group: int | None = None
    """None where each matrix has its own."""
    step: int | None = None
    """The inputs that share a multiplier, if there are any."""
    minima: bool = False
    """Each group has a minimum in float16, and each step a zero."""
    middle: int = 0
    """The code that stands for 0."""
    table: tuple[int, ...] = ()
    """The levels of the 16 codes, where those are not evenly spaced."""
    unit: float = 1.0
    floating: bool = False
    """A code is a float8 e4m3."""

    @functools.cached_property
    def levels(self) -> Array:
        codes = np.arange(1 << self.bits)
        if self.floating:  # with its sign in place and the rest one bit lower, it is the float16 of 1/256 of it
            halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).astype(np.uint16).view(np.float16)
            return np.multiply(halves, 256, dtype=np.float32)
        return np.array(self.table or codes - self.middle, np.float32)

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths in which a code is held, low bits first. Each divides a byte."""
        return {3: (2, 1), 5: (4, 1), 6: (4, 2)}.get(self.bits, (self.bits,))

    @property
    def has_offsets(self) -> bool:
        return self.minima or self.scales == "word"

    @property
    def shares_a_byte(self) -> bool:
        """A step's multiplier takes the low half, and its zero the high one. Two bytes would add a fifth to Q2_K."""
        return self.bits == 2


def _signed(*sizes: int) -> tuple[int, ...]:
    """Codes whose top bit is a sign."""
    return tuple(sign * size for sign in (1, -1) for size in (*sizes, *[0] * 8)[:8])


_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
QUANTIZED = {
    # AWQ, GPTQ, compressed-tensors, and quantizing at load
    "i4": Format(4, "word"),
    "i8": Format(8, "word"),
    "f8": Format(8, "word", floating=True),
    # MXFP4
    "f4": Format(4, "exponent", 32, table=_signed(0, 1, 2, 3, 4, 6, 8, 12), unit=1 / 2),
    # GGML
    "q4_0": Format(4, "f16", 32, middle=8),
    "q4_1": Format(4, "f16", 32, minima=True),
    "q5_0": Format(5, "f16", 32, middle=16),
    "q5_1": Format(5, "f16", 32, minima=True),
    "q8_0": Format(8, "f16", 32, middle=128),
    "q2_k": Format(2, "f16", 256, 16, minima=True),
    "q3_k": Format(3, "f16", 256, 16, middle=4),
    "q4_k": Format(4, "f16", 256, 32, minima=True),
    "q5_k": Format(5, "f16", 256, 32, minima=True),
    "q6_k": Format(6, "f16", 256, 16, middle=32),
    "iq4_nl": Format(4, "f16", 32, table=_IQ4),
    "iq4_xs": Format(4, "f16", 256, 32, table=_IQ4),
    # The entries of GGML's codebooks are made of at most 16 numbers, so each weight is held as one of those.
    "iq1": Format(4, "f16", 256, 16, table=(-7, 1, 9, *[0] * 5, -9, -1, 7, *[0] * 5), unit=1 / 8),
    "iq2": Format(4, "f16", 256, 16, table=_signed(8, 25, 43), unit=1 / 8),
    "iq3_xxs": Format(4, "f16", 256, 32, table=_signed(4, 12, 20, 28, 36, 44, 52, 62), unit=1 / 4),
    "iq3_s": Format(4, "f16", 256, 32, table=_signed(*range(1, 16, 2))),
}
