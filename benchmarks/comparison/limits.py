"""The machine's bandwidth and arithmetic peaks, and the speed that they allow in each cell."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
from numba import types
from numba.core import cgutils

from abreast.backends.cpu.abi import LANES
from abreast.backends.cpu.forms import ROUNDED
from abreast.backends.cpu.kernels import intrinsics, products
from abreast.backends.cpu.kernels.intrinsics import FLOATS, TARGET, WORDS, at, floats, load, splat, total
from abreast.backends.cpu.memory import address, allocate
from abreast.backends.cpu.weights.fixed_point import FixedPoint, forms
from abreast.backends.cpu.weights.packing import packed_bytes
from abreast.options.config import EngineConfig
from abreast.program.ops import Attend, Linear
from abreast.runner.model import open_model
from comparison.cells import DECODES, PREFILL, PROMPT, REPLY

_CHAINS = min(16, TARGET.accumulators)
_TURNS, _BYTES = 10_000_000, 1 << 30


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


_floats = _multiplier(FLOATS, lambda b, total: intrinsics.multiply_add(b, total, total, total))
_shorts = _multiplier(WORDS, _pairs)
_bytes = _multiplier(WORDS, lambda b, total: products.add_byte_products(b, total, total, total))


@numba.njit(nogil=True)
def _read(start, size, streams):
    values, sums, each = floats(start), splat(0.0), size // 4 // streams
    for index in range(0, each, LANES):
        line = load(values, index)
        for stream in range(1, streams):
            line = line + load(values, stream * each + index)
        sums = sums + line
    return total(sums)


class Machine:
    def __init__(self, threads):
        self._threads, self._pool, self._memory = threads, ThreadPoolExecutor(threads), allocate(_BYTES)
        self._memory[:] = 0
        self.peaks()

    def _seconds(self, function, *arguments):
        share = _BYTES // self._threads // 4096 * 4096
        starts = [address(self._memory) + thread * share for thread in range(self._threads)]
        began = time.perf_counter()
        list(self._pool.map(lambda start: function(start, *arguments), starts))
        return time.perf_counter() - began

    def peaks(self):
        """Bytes a second, and multiplications a second in float32, int16 and int8. Each is the best of three tries."""
        share, work = _BYTES // self._threads // 4096 * 4096, self._threads * _TURNS * _CHAINS * LANES
        bandwidth = share * self._threads / min(self._seconds(_read, share, streams) for streams in (1, 2, 4))
        kinds = (_floats, 1), (_shorts, 2), (_bytes, 4) if TARGET.multiplies_bytes else (_shorts, 2)
        return bandwidth, *(each * work / min(self._seconds(kind, _TURNS) for _ in range(3)) for kind, each in kinds)


def allowance(folder, precision):
    """From the peaks to each cell's tokens a second, were our bytes and products to move at them."""
    model = open_model(EngineConfig(str(folder), quantization=None if precision == "16-bit" else precision))
    program = model.program
    source = FixedPoint.of(model.source, program, forms(TARGET))
    body, head = ([op.weight for op in part if isinstance(op, Linear)] for part in (program.body, program.head))
    held = sum(packed_bytes(weight, source) for weight in body + head)
    each, last = (sum(len(it.rows) * it.columns for it in part) for part in (body, head))
    attending = 2 * sum(op.out.width for op in program.body if isinstance(op, Attend))
    cached = 4 * sum(cache.heads * cache.head_dim for cache in program.caches)

    def allowed(peaks):
        bandwidth, real, shorts, small = peaks
        peak = small if precision != "16-bit" else shorts if source.dtype(head[0]) in ROUNDED else real

        def speed(rows, logits, depth, streams):
            multiplying = (rows * each + logits * last) / peak + rows * depth * attending / real
            return rows / max(multiplying, (held + streams * depth * cached) / bandwidth)

        decodes = {cell: speed(count, count, depth + REPLY / 2, count) for cell, (count, depth) in DECODES.items()}
        return {PREFILL: speed(PROMPT, 1, PROMPT / 2, 1), **decodes}

    return allowed
