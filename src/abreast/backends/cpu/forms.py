"""How the CPU multiplies a matrix of integers: its format, and the integers that its inputs are rounded to.

Inputs are rounded a step at a time, with a scale for each step, so the sum over a step is an exact integer. A form
named like a stored format meets inputs of 16 bits, and with "+bytes" inputs of 8. ``weights/fixed_point.py`` describes
the forms that it makes of floats.
"""

from dataclasses import dataclass

from abreast.backends.cpu.abi import HADAMARD, LANES, LEVELS, STEP_HEADER
from abreast.core.sizes import ceil_div, round_up
from abreast.weights.formats import QUANTIZED, Format

BYTES_STEP = 32
"""The inputs that share a scale as bytes, unless the weights' own steps are shorter."""


@dataclass(frozen=True)
class Rounding:
    """What a row of inputs becomes: a header for each step, and then all codes. Equal ones are made once."""

    kernel: str
    code_bytes: int
    group: int
    """The row is padded to a multiple of this."""
    step: int
    summed: int = 1
    """The steps that share an offset. The header of the last has the sum of their inputs."""
    lift: int = 0
    narrow: bool = False
    copies: int = 1
    """Of the codes. q16 has room for a second, as the bytes that AMX takes."""

    def codes_start(self, width: int) -> int:
        """In bytes. Floats have no headers."""
        steps = 0 if self.code_bytes == 4 else ceil_div(width, self.group) * (self.group // self.step)
        return round_up(steps * STEP_HEADER, 4 * LANES)

    def row_bytes(self, width: int) -> int:
        return self.codes_start(width) + round_up(width, self.group) * self.code_bytes * self.copies


@dataclass(frozen=True)
class Form:
    kind: Format
    input_bytes: int
    rotated: bool = False
    by_length: bool = False
    """Inputs are scaled by their length as a vector, and that is what bounds a sum."""

    @property
    def step(self) -> int | None:
        """None where it is the whole of a group, whose size is the matrix's own."""
        return self.kind.step or self.kind.group or (BYTES_STEP if self.input_bytes == 1 else None)

    @property
    def chunk(self) -> int:
        """The inputs in one iteration of the tile's inner loop. Each plane of their codes fills whole lines."""
        if self.input_bytes == 1 and (self.by_length or not self.rotated):
            return 32 if self.kind.bits % 2 else min(32, self.step or 32)
        return max(16 // self.input_bytes, 32 // min(self.kind.planes))

    @property
    def lift(self) -> int:
        """Products take the weights unsigned, so much above what is summed. A sum starts by taking that off.

        Where a format has offsets, those make up for the difference between its levels and what is summed.
        """
        kind = self.kind
        if kind.table:
            return -min(kind.table) if min(kind.table) >= -64 else 128
        return (1 << kind.bits - 1 if kind.bits > 4 else 0) if kind.has_offsets else kind.middle

    @property
    def narrow(self) -> bool:
        """The sum over half of a step fits 16 bits, so a CPU without byte products need not widen each pair's."""
        kind, step = self.kind, self.step
        if self.input_bytes == 2 or step is None:
            return False
        largest = max(map(abs, kind.table)) if kind.table else max(self.lift, (1 << kind.bits) - 1 - self.lift)
        return self.by_length or largest * 127 * step // 2 < 1 << 15

    def rounding(self, group: int) -> Rounding:
        step = self.step or group
        if self.rotated:
            return Rounding(f"fixed.to_rotated_bytes.{'n4' if self.by_length else 'q8'}", 1, group, step)
        if self.by_length:
            return Rounding("fixed.to_shorts", 2, group, step, copies=2)
        summed = group // step if self.kind.step is None else 1
        kernel = f"quantized.to_integers.{self.input_bytes}"
        return Rounding(kernel, self.input_bytes, group, step, summed, self.lift, self.narrow)


ROUNDED = {
    "q16": Form(Format(16, "bf16"), 2, by_length=True),
    "q8": Form(Format(8, "bf16", HADAMARD, middle=128), 1, rotated=True),
    "q4": Form(Format(4, "bf16", HADAMARD, table=LEVELS), 1, rotated=True),
    "n4": Form(Format(4, "bf16", HADAMARD, table=tuple(round(it / 4) for it in LEVELS)), 1, True, by_length=True),
}
"""The forms that floats are rounded to."""
_STORED = {name: kind for name, kind in QUANTIZED.items() if not kind.floating}
FORMS = ROUNDED | {name: Form(kind, 2) for name, kind in _STORED.items()}
FORMS |= {f"{name}+bytes": Form(kind, 1) for name, kind in _STORED.items()}


def rounding_for(dtype: str, group: int) -> Rounding:
    """Against float8, inputs stay as they are, and are only put in order and padded."""
    return FORMS[dtype].rounding(group) if dtype in FORMS else Rounding("float8.in_order", 4, group, group)
