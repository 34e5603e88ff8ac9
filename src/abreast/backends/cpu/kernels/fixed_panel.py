"""Reads a packed panel of integer weights, for the tiles: its scales, and its codes as bytes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.forms import Form
from abreast.backends.cpu.kernels.intrinsics import (
    FLOATS,
    I8,
    I32,
    I64,
    SHORTS,
    WORDS,
    at,
    broadcast,
    multiply_add,
    widen_half,
    words,
)
from abreast.backends.cpu.kernels.products import PAIRS, QUADS, look_up
from abreast.backends.cpu.kernels.tile import offset

LINE = 4 * LANES
_BYTES = ir.VectorType(I8, LANES)


class Operands(NamedTuple):
    """Addresses are those of the first group to add."""

    x: Any
    x_row: Any
    x_codes: Any
    x_headers: Any
    """These two count from the start of a row."""
    codes: Any
    headers: Any
    header_bytes: Any
    """Of a panel's group."""
    w_panel: Any
    groups: Any
    group: Any
    ahead: Any
    pace: Any
    passing: Any
    zero_step: Any


def pairs(value: int) -> Any:
    return PAIRS([value - (value >> 15 << 16)] * 2 * LANES)


def _floats(value: float) -> Any:
    return FLOATS([float(value)] * LANES)


@dataclass
class Scales:
    """Reads a panel's header for one group. An offset is what each of a step's inputs adds, besides its code."""

    b: Any
    form: Form
    header: Any
    given: Operands

    def __post_init__(self) -> None:
        b, kind = self.b, self.form.kind
        if kind.scales == "word":
            narrow = b.icmp_signed("==", self.given.header_bytes, I64(LINE))
            bits = b.and_(self._load(0, WORDS), broadcast(b, b.select(narrow, I32(-256), I32(-1))))
            self._scale = b.bitcast(bits, FLOATS)
        elif kind.scales == "f16":
            self._scale = widen_half(b, self._load(0, SHORTS))
        else:
            layout, shift = (SHORTS, 16) if kind.scales == "bf16" else (_BYTES, 23)
            self._scale = b.bitcast(b.shl(b.zext(self._load(0, layout), WORDS), words(shift)), FLOATS)
        if kind.unit != 1:
            self._scale = b.fmul(self._scale, _floats(kind.unit))
        self._minimum = widen_half(b, self._load(2 * LANES, SHORTS)) if kind.minima else None

    def _load(self, place: Any, layout: Any) -> Any:
        return self.b.load(at(self.b, offset(self.b, self.header, place, 1), layout), align=1)

    def of_step(self, step: Any) -> tuple[Any, Any]:
        """The scale, and the offset if each step has its own."""
        b, kind = self.b, self.form.kind
        if not (kind.step and kind.group):
            return self._scale, None
        place = offset(b, I64((4 if kind.minima else 2) * LANES), step, LANES)
        held = b.sext(self._load(place, _BYTES), WORDS)
        scale = b.fmul(self._scale, b.sitofp(b.and_(held, words(15)) if kind.shares_a_byte else held, FLOATS))
        if not kind.minima:
            return scale, None
        if kind.shares_a_byte:
            zeros = b.and_(b.lshr(held, words(4)), words(15))
        else:
            zeros = b.zext(self._load(offset(b, place, kind.group // kind.step, LANES), _BYTES), WORDS)
        return scale, self._offset(scale, b.fmul(self._minimum, b.sitofp(zeros, FLOATS)))

    def of_group(self) -> Any:
        """The offset, if the whole group has one."""
        b, kind = self.b, self.form.kind
        if kind.scales == "word":
            zeros = b.sitofp(b.and_(self._load(b.sub(self.given.header_bytes, I64(LINE)), WORDS), words(255)), FLOATS)
            less = multiply_add(b, zeros, broadcast(b, b.fneg(self.given.zero_step)), _floats(self.form.lift))
            return b.fmul(self._scale, less)
        return self._offset(self._scale, self._minimum) if kind.minima and not kind.step else None

    def _offset(self, scale: Any, minimum: Any) -> Any:
        b, lift = self.b, self.form.lift
        return multiply_add(b, scale, _floats(lift), b.fneg(minimum)) if lift else b.fneg(minimum)


def read_line(b: Any, codes: Any, line: int) -> Any:
    return b.load(at(b, offset(b, codes, line, LINE), PAIRS), align=4)


def read_four(b: Any, form: Form, codes: Any, index: int, lowered: bool = False) -> Any:
    """Each output's weights for four of a chunk's inputs, as bytes. They are unsigned, or ``lowered`` by the lift."""
    kind, less = form.kind, form.lift if lowered else 0
    four, first_line = pairs(0), 0
    for place, width in zip((0, kind.planes[0]), kind.planes, strict=False):
        line, held_at = divmod(index * width, 8)
        lanes = read_line(b, codes, first_line + line)
        moved = b.lshr(lanes, pairs(held_at - place)) if held_at > place else b.shl(lanes, pairs(place - held_at))
        four = b.or_(four, b.and_(moved, pairs(0x0101 * ((1 << width) - 1 << place))))
        first_line += form.chunk * width // 32
    if kind.table:
        return b.bitcast(look_up(b, [level + form.lift - less for level in kind.table], four), PAIRS)
    return b.bitcast(b.add(b.bitcast(four, QUADS), QUADS([-less] * QUADS.count)), PAIRS)
