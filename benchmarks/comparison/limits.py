"""The machine's bandwidth and arithmetic peaks, and the speed that they allow in each cell."""

import struct
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.forms import FORMS
from abreast.backends.cpu.kernels import intrinsics, products
from abreast.backends.cpu.kernels.amx_tile import amx
from abreast.backends.cpu.kernels.intrinsics import FLOATS, I8, TARGET, WORDS, at, floats, load, splat, total
from abreast.backends.cpu.memory import address, allocate
from abreast.backends.cpu.weights.fixed_point import FixedPoint, forms
from abreast.backends.cpu.weights.packing import packed_bytes
from abreast.options.config import EngineConfig
from abreast.program.ops import Attend, Experts, Linear
from abreast.runner.model import open_model

_CHAINS = min(16, TARGET.accumulators)
_TURNS, _BYTES = 4_000_000, 1 << 29


def _multiplier(layout, step):
    """Independent sums in registers. Each is its own operand, so no product can be taken out of the loop."""

    def emit(b, place, turns):
        places = [at(b, b.add(place, turns.type(4 * LANES * chain)), layout) for chain in range(_CHAINS)]
        sums = [cgutils.alloca_once_value(b, b.load(each)) for each in places]
        with cgutils.for_range(b, turns):
            for each in sums:
                b.store(step(b, b.load(each)), each)
        for each, where in zip(sums, places, strict=True):
            b.store(b.load(each), where)

    primitive = intrinsics.primitive(types.void, types.int64, types.int64)(emit)
    return numba.njit(nogil=True)(lambda place, turns: primitive(place, turns))


def _pairs(b, total):
    codes = b.bitcast(total, products.PAIRS)
    return products.add_pair_products(b, total, codes, codes)


def _quads(b, total):
    if products.SUMS_IN_HALVES:
        return b.bitcast(products.add_half_products(b, b.bitcast(total, products.PAIRS), total, total), WORDS)
    return products.add_byte_products(b, total, total, total)


_floats = _multiplier(FLOATS, lambda b, total: intrinsics.multiply_add(b, total, total, total))
_shorts = _multiplier(WORDS, _pairs)
_bytes = _multiplier(WORDS, _quads)


@numba.njit(nogil=True)
def _read(start, size, streams):
    values, sums, each = floats(start), splat(0.0), size // 4 // streams
    for index in range(0, each, LANES):
        line = load(values, index)
        for stream in range(1, streams):
            line = line + load(values, stream * each + index)
        sums = sums + line
    return total(sums)


def _emit_amx(b, place, turns):
    """Four sums of 16 by 16, each from 64 bytes a row."""
    amx(b, "ldtilecfg", at(b, place, I8))
    with cgutils.for_range(b, turns):
        for sums in range(4):
            amx(b, "tdpbssd", sums, 4 + sums // 2, 6 + sums % 2)
    amx(b, "tilerelease")


_amx_primitive = intrinsics.primitive(types.void, types.int64, types.int64)(_emit_amx)
_amx = numba.njit(nogil=True)(lambda place, turns: _amx_primitive(place, turns))
_AMX_CONFIG, _AMX_TURNS = struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8), 200_000


class Peaks(NamedTuple):
    """Bytes a second, and multiplications a second."""

    bandwidth: float
    floats: float
    shorts: float
    bytes: float
    """On AVX2, with sums of 16 bits, which only narrow forms can use."""
    amx: float
    """Of bytes. 0 without it."""


class Machine:
    def __init__(self, threads):
        self._threads, self._pool, self._memory = threads, ThreadPoolExecutor(threads), allocate(_BYTES)
        self._memory[:] = 0
        self._config = np.frombuffer(_AMX_CONFIG, np.uint8).copy()
        self.peaks(_BYTES)

    def _seconds(self, function, share, *arguments):
        starts = [address(self._memory) + thread * share for thread in range(self._threads)]
        began = time.perf_counter()
        list(self._pool.map(lambda start: function(start, *arguments), starts))
        return time.perf_counter() - began

    def peaks(self, held):
        """The bandwidth is that over ``held`` bytes, read again and again, so that a cache helps it as it helps us."""
        share, work = min(held, _BYTES) // self._threads // 4096 * 4096, self._threads * _TURNS * _CHAINS * LANES
        reading = min(self._seconds(_read, share, share, streams) for streams in (1, 2, 4, 8))
        kinds = (_floats, 1), (_shorts, 2), (_bytes, 4)
        vectors = (each * work / self._seconds(kind, share, _TURNS) for kind, each in kinds)
        tiles = 0.0
        if TARGET.has("amx-int8"):
            seconds = self._seconds(lambda _: _amx(address(self._config), _AMX_TURNS), 0)
            tiles = self._threads * _AMX_TURNS * 4 * 16 * 16 * 64 / seconds
        return Peaks(share * self._threads / reading, *vectors, tiles)


class Allowance:
    """The speed at which our bytes would move at the bandwidth, or our products run at the peak, if that is lower."""

    def __init__(self, path, precision):
        quantization = precision if precision.startswith("int") else None
        model = open_model(EngineConfig(str(path), quantization=quantization, skip_tokenizer_init=True))
        self._program, self._source = model.program, FixedPoint.of(model.source, model.program, forms(TARGET))
        self._body, self._head = (
            [op for op in part if isinstance(op, Linear | Experts)] for part in (model.program.body, model.program.head)
        )
        used = [FORMS[dtype] for op in self._body if (dtype := self._source.dtype(op.weights[0])) in FORMS]
        self._in_bytes, self._in_integers = any(it.input_bytes == 1 for it in used), bool(used)
        self.held = int(self._read(1))
        """By the weights that one token reads."""

    def _read(self, rows):
        """Tokens are taken to choose their experts at random."""
        total = 0
        for op in self._body + self._head:
            count = len(op.experts) if isinstance(op, Experts) else 1
            total += packed_bytes(op.weights[0], self._source) * count * (1 - (1 - op.depth / count) ** rows)
        return total

    def speed(self, cell, peaks):
        """On AMX, a product of 16-bit numbers takes four of bytes. Attention is counted at the peak too."""
        program, (streams, tokens, steps) = self._program, cell
        rows, logits, depth = (streams, streams, tokens + steps / 2) if streams else (tokens, 1, tokens / 2)
        each, last = (
            sum(len(op.weights[0].rows) * op.weights[0].columns * op.depth for op in part)
            for part in (self._body, self._head)
        )
        attending = 2 * sum(op.out.width for op in program.body if isinstance(op, Attend))
        wide = peaks.shorts if self._in_integers else peaks.floats
        peak = max(peaks.bytes, peaks.amx) if self._in_bytes else max(wide, peaks.amx / 4)
        cached = 4 * depth * sum(cache.heads * cache.head_dim for cache in program.caches) + 2 * program.state_bytes
        multiplying = (rows * (each + depth * attending) + logits * last) / peak
        return rows / max(multiplying, (self._read(rows) + streams * cached) / peaks.bandwidth)
