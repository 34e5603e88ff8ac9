"""GGML's types of block, as GGUF files hold them, taken apart into the codes and scales of ``weights/formats.py``.

Each function below takes blocks, one to a row of bytes. Nothing is rounded.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from abreast.core.errors import CheckpointError
from abreast.core.step import Array
from abreast.weights.codes import group_bytes
from abreast.weights.formats import QUANTIZED
from abreast.weights.source import STORAGE, Block, Grouping, dequantize, to_float32

_EACH_BYTE = 0x0101010101010101


class NotFinite(Exception):
    """A block's scale is NaN or infinity."""


class _Parts(NamedTuple):
    codes: Array
    scales: Array
    zeros: Array | None = None
    multipliers: Array | None = None
    minima: Array | None = None


def _field(blocks: Array, start: int, stop: int, dtype: str = "u1") -> Array:
    """A copy of those bytes. Taken as one item each, they are copied far sooner."""
    return np.ascontiguousarray(blocks[:, start:stop].view(f"V{stop - start}")).view(dtype)


def _half(blocks: Array, start: int) -> Array:
    return _field(blocks, start, start + 2, "<f2").astype(np.float32)


def _spread(blocks: Array, start: int, stop: int, bits: int, run: int) -> Array:
    """Each ``run`` of bytes holds that many numbers in its lowest ``bits``, the next as many above those, and so on."""
    data, count = _field(blocks, start, stop).reshape(-1), 8 // bits
    words, mask = (data.view("<u8"), np.uint64(_EACH_BYTE)) if data.size % 8 == 0 else (data, np.uint8(1))
    out, number = np.empty((data.size // run, count), f"V{run}"), mask.dtype.type
    for place in range(count):
        out[:, place] = (words >> number(bits * place) & mask * number((1 << bits) - 1)).view(out.dtype)
    return out.view(np.uint8).reshape(len(blocks), -1)


def _above(low: Array, high: Array, shift: int) -> Array:
    low |= high * np.uint8(1 << shift)
    return low


def _fifth_bits(blocks: Array, start: int) -> Array:
    return np.unpackbits(_field(blocks, start, start + 4), bitorder="little").reshape(len(blocks), -1)


def _q4_0(blocks: Array) -> _Parts:
    return _Parts(_spread(blocks, 2, 18, 4, 16), _half(blocks, 0))


def _q4_1(blocks: Array) -> _Parts:
    return _Parts(_spread(blocks, 4, 20, 4, 16), _half(blocks, 0), minima=-_half(blocks, 2))


def _q5_0(blocks: Array) -> _Parts:
    return _Parts(_above(_spread(blocks, 6, 22, 4, 16), _fifth_bits(blocks, 2), 4), _half(blocks, 0))


def _q5_1(blocks: Array) -> _Parts:
    codes = _above(_spread(blocks, 8, 24, 4, 16), _fifth_bits(blocks, 4), 4)
    return _Parts(codes, _half(blocks, 0), minima=-_half(blocks, 2))


def _q8_0(blocks: Array) -> _Parts:
    return _Parts(_field(blocks, 2, 34) ^ 0x80, _half(blocks, 0))


def _mxfp4(blocks: Array) -> _Parts:
    """The least scale, 2 ** -127, is read as 0, and the byte for NaN as infinity."""
    return _Parts(_spread(blocks, 1, 17, 4, 16), np.left_shift(blocks[:, :1], 23, dtype=np.uint32).view(np.float32))


def _q2_k(blocks: Array) -> _Parts:
    both = _field(blocks, 0, 16)
    return _Parts(_spread(blocks, 16, 80, 2, 32), _half(blocks, 80), both >> 4, both & 15, _half(blocks, 82))


def _q3_k(blocks: Array) -> _Parts:
    codes = _above(_spread(blocks, 32, 96, 2, 32), _spread(blocks, 0, 32, 1, 32), 2)
    multipliers = _above(_spread(blocks, 96, 104, 4, 8), _spread(blocks, 104, 108, 2, 4), 4) - np.uint8(32)
    return _Parts(codes, _half(blocks, 108), multipliers=multipliers)


def _with_six_bit_steps(codes: Array, blocks: Array) -> _Parts:
    """Four multipliers, then four zeros, each with the top two bits of a later one; then the low bits of those."""
    first, second, rest = _field(blocks, 4, 16, "<u4").T
    multipliers, zeros = (
        np.stack((own & 0x3F3F3F3F, low & 0x0F0F0F0F | own >> 2 & 0x30303030), 1).view(np.uint8)
        for own, low in ((first, rest), (second, rest >> 4))
    )
    return _Parts(codes, _half(blocks, 0), zeros, multipliers, _half(blocks, 2))


def _q4_k(blocks: Array) -> _Parts:
    return _with_six_bit_steps(_spread(blocks, 16, 144, 4, 32), blocks)


def _q5_k(blocks: Array) -> _Parts:
    return _with_six_bit_steps(_above(_spread(blocks, 48, 176, 4, 32), _spread(blocks, 16, 48, 1, 32), 4), blocks)


def _q6_k(blocks: Array) -> _Parts:
    codes = _above(_spread(blocks, 0, 128, 4, 64), _spread(blocks, 128, 192, 2, 32), 4)
    return _Parts(codes, _half(blocks, 208), multipliers=_field(blocks, 192, 208))


def _iq4_xs(blocks: Array) -> _Parts:
    multipliers = _above(_spread(blocks, 4, 8, 4, 1), _spread(blocks, 2, 4, 2, 1), 4) - np.uint8(32)
    return _Parts(_spread(blocks, 8, 136, 4, 16), _half(blocks, 0), multipliers=multipliers)


# In the types with a codebook, an index stands for 4 or 8 weights. A byte of signs turns 8 of them.

_SIGNS = (8 * np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")).view("<u8")
_EVEN_SIGNS = _SIGNS[[seven | seven.bit_count() % 2 << 7 for seven in range(128)]]
"""Seven are stored, and the eighth makes their number even."""


@functools.cache
def _codebook(name: str) -> Array:
    """Each entry as one integer, whose bytes say which of the codebook's sizes each weight has."""
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    entries: Array = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    return entries.view(f"<u{entries.shape[1]}")[:, 0]


def _looked_up(name: str, indices: Array, signs: Array, scales: Array, steps: Array) -> _Parts:
    codes = _codebook(name).take(indices).reshape(len(scales), -1).view("<u8") | signs.reshape(len(scales), -1)
    return _Parts(codes.view(np.uint8), scales, multipliers=(2 * steps + 1).astype(np.uint8))


def _fields(words: Array, bits: int, count: int) -> Array:
    """The lowest ``count`` fields of each word, side by side."""
    fields: Array = words[..., None] >> np.arange(0, bits * count, bits, dtype=words.dtype) & (1 << bits) - 1
    return fields.reshape(len(words), -1)


def _long_indices(low: Array, high: Array) -> Array:
    indices: Array = low | high.astype(np.uint16) << 8
    return indices


def _iq2_xxs(blocks: Array) -> _Parts:
    words = _field(blocks, 2, 66, "<u4")
    indices, rest = np.ascontiguousarray(words[:, ::2]).view(np.uint8), words[:, 1::2]
    return _looked_up("IQ2_XXS", indices, _EVEN_SIGNS[_fields(rest, 7, 4)], _half(blocks, 0), (rest >> 28).repeat(2, 1))


def _iq2_xs(blocks: Array) -> _Parts:
    words = _field(blocks, 2, 66, "<u2")
    return _looked_up("IQ2_XS", words & 511, _EVEN_SIGNS[words >> 9], _half(blocks, 0), _spread(blocks, 66, 74, 4, 1))


def _iq2_s(blocks: Array) -> _Parts:
    indices = _long_indices(blocks[:, 2:34], _spread(blocks, 66, 74, 2, 1))
    return _looked_up("IQ2_S", indices, _SIGNS[blocks[:, 34:66]], _half(blocks, 0), _spread(blocks, 74, 82, 4, 1))


def _iq3_xxs(blocks: Array) -> _Parts:
    rest = _field(blocks, 66, 98, "<u4")
    return _looked_up("IQ3_XXS", blocks[:, 2:66], _EVEN_SIGNS[_fields(rest, 7, 4)], _half(blocks, 0), rest >> 28)


def _iq3_s(blocks: Array) -> _Parts:
    indices = _long_indices(blocks[:, 2:66], _spread(blocks, 66, 74, 1, 1))
    return _looked_up("IQ3_S", indices, _SIGNS[blocks[:, 74:106]], _half(blocks, 0), _spread(blocks, 106, 110, 4, 1))


def _iq1_s(blocks: Array) -> _Parts:
    """In place of signs, one bit says whether an eighth is added to the weights or taken from them."""
    rest = _field(blocks, 34, 50, "<u2")
    indices, lowered = _long_indices(blocks[:, 2:34], _fields(rest, 3, 4)), (rest >> 15).repeat(4, 1)
    return _looked_up("IQ1_S", indices, _SIGNS[255 * lowered], _half(blocks, 0), (rest >> 12 & 7).repeat(2, 1))


def _iq1_m(blocks: Array) -> _Parts:
    """The scale's 16 bits lie at the tops of the four words that hold the multipliers."""
    high, words = _spread(blocks, 32, 48, 4, 1), _field(blocks, 48, 56, "<u2")
    scales = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), 1, keepdims=True)
    indices, lowered = _long_indices(blocks[:, :32], high & 7), _SIGNS[255 * (high >> 3)]
    return _looked_up("IQ1_S", indices, lowered, scales.view(np.float16).astype(np.float32), _fields(words, 3, 4))


class GgmlType(NamedTuple):
    name: str
    size: int
    """The weights in a block."""
    bytes: int
    dtype: str
    """A key of STORAGE or of QUANTIZED."""
    parts: Callable[[Array], _Parts] | None = None

    @property
    def widened(self) -> bool:
        """It has a codebook, and is held in more bits than the file has."""
        return self.name.startswith(("IQ1", "IQ2", "IQ3"))

    @property
    def bits_held(self) -> float:
        """For a weight, with its scales."""
        return 8 * (group_bytes(QUANTIZED[self.dtype], self.grouping()) if self.parts else self.bytes) / self.size

    def require(self) -> None:
        if self.widened and not importlib.util.find_spec("gguf"):
            raise CheckpointError(
                f"The type {self.name} needs its codebook, which the gguf package has. Run `pip install gguf`, or use "
                "a file of another type, such as Q4_K_M or IQ4_XS."
            )

    def grouping(self, order: str | None = None) -> Grouping:
        return Grouping(self.size, order=order)

    def block(self, raw: Array, row: int = 0) -> Block:
        """``raw`` holds whole rows of the matrix, as bytes."""
        raw = np.ascontiguousarray(raw)
        if self.parts is None:
            return Block(row, 0, raw.view(STORAGE[self.dtype]))
        codes, scales, zeros, multipliers, minima = (
            None if it is None else it.reshape(len(raw), -1) for it in self.parts(raw.reshape(-1, self.bytes))
        )
        if not all(np.isfinite(it).all() for it in (scales, minima) if it is not None):
            raise NotFinite
        assert codes is not None
        return Block(row, 0, codes, scales, zeros, None if multipliers is None else multipliers.view(np.int8), minima)

    def floats(self, raw: Array) -> Array:
        block = self.block(raw)
        return dequantize(block, self.grouping(), self.dtype) if self.parts else to_float32(block.values)


TYPES = {
    0: GgmlType("F32", 1, 4, "f32"),
    1: GgmlType("F16", 1, 2, "f16"),
    30: GgmlType("BF16", 1, 2, "bf16"),
    2: GgmlType("Q4_0", 32, 18, "q4_0", _q4_0),
    3: GgmlType("Q4_1", 32, 20, "q4_1", _q4_1),
    6: GgmlType("Q5_0", 32, 22, "q5_0", _q5_0),
    7: GgmlType("Q5_1", 32, 24, "q5_1", _q5_1),
    8: GgmlType("Q8_0", 32, 34, "q8_0", _q8_0),
    10: GgmlType("Q2_K", 256, 84, "q2_k", _q2_k),
    11: GgmlType("Q3_K", 256, 110, "q3_k", _q3_k),
    12: GgmlType("Q4_K", 256, 144, "q4_k", _q4_k),
    13: GgmlType("Q5_K", 256, 176, "q5_k", _q5_k),
    14: GgmlType("Q6_K", 256, 210, "q6_k", _q6_k),
    20: GgmlType("IQ4_NL", 32, 18, "iq4_nl", _q4_0),
    23: GgmlType("IQ4_XS", 256, 136, "iq4_xs", _iq4_xs),
    39: GgmlType("MXFP4", 32, 17, "f4", _mxfp4),
    16: GgmlType("IQ2_XXS", 256, 66, "iq2", _iq2_xxs),
    17: GgmlType("IQ2_XS", 256, 74, "iq2", _iq2_xs),
    22: GgmlType("IQ2_S", 256, 82, "iq2", _iq2_s),
    18: GgmlType("IQ3_XXS", 256, 98, "iq3_xxs", _iq3_xxs),
    21: GgmlType("IQ3_S", 256, 110, "iq3_s", _iq3_s),
    19: GgmlType("IQ1_S", 256, 50, "iq1", _iq1_s),
    29: GgmlType("IQ1_M", 256, 56, "iq1", _iq1_m),
}
"""By their ids."""
OTHER_NAMES = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 34: "TQ1_0", 35: "TQ2_0"}
OTHER_NAMES |= {40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}
