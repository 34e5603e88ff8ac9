"""The ops that write and read the KV cache."""

from collections.abc import Callable, Hashable

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.memory import address, row_floats
from abreast.backends.cpu.page_sizes import head_bytes
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.runtime.query_blocks import block_size, partial_results
from abreast.backends.cpu.runtime.rope_tables import ByPage
from abreast.core.sizes import round_up
from abreast.core.step import PAGE, Array
from abreast.program import ops
from abreast.program.op import Paged
from abreast.weights.source import WeightSource

_CACHE = Record("cache page_bytes head_bytes head_dim table")
"""``table`` is the layer's group among the frame's slots and page tables."""
STORE = Record("keys keys_row values values_row width", base=_CACHE)
ATTEND = Record(
    "x x_row out out_row width group skip window sinks partials partials_row arrivals arrivals_row", "scale cap", _CACHE
)
"""``partials`` holds each KV head's results by chunk of keys, and ``arrivals`` counts the chunks that are done."""
ATTEND_INT8 = Record("key_bias bias_queries bias_queries_row turns turns_row half paired", base=ATTEND)
"""``turns`` is the ``ByPage`` table of a rotation of ``half`` pairs."""
HADAMARD = Record("x x_row out out_row width run factors")


def _kernel(function: str) -> Callable[[ops.Store | ops.Attend, WeightSource], list[str]]:
    names = {"auto": "attention.{}.f16", "float32": "attention.{}.f32", "int8": "attention_int8.{}"}
    return lambda op, source: [names[op.cache.dtype].format(function)]


@lowers(ops.Hadamard, "hadamard.heads")
def _hadamard(op: ops.Hadamard, at: Addresses) -> Array:
    factors = at.keep(np.resize(op.factors(), row_floats(op.x.width)))
    return HADAMARD(**at.rows(x=op.x, out=op.out), width=op.x.width, run=op.run, factors=factors)


def _cache(cache: Paged, at: Addresses) -> dict[str, int]:
    pages = at.cache[cache]
    sizes = {"page_bytes": pages.shape[1], "head_bytes": head_bytes(cache), "head_dim": cache.head_dim}
    return {"cache": address(pages), "table": at.program.group(cache), **sizes}


@lowers(ops.Store, _kernel("write"), scratch=lambda op: abi.LANES, case=None)
def _store(op: ops.Store, at: Addresses) -> Array:
    return STORE(**_cache(op.cache, at), **at.rows(keys=op.keys, values=op.values), width=op.keys.width)


def _attention_scratch(op: ops.Attend) -> int:
    """A block's queries and sums, and a tile's scores and results."""
    row, scores = row_floats(op.cache.head_dim), row_floats(abi.KEY_CHUNK)
    if op.cache.dtype == "int8":  # also a chunk's values and scales, and for each query what meets a bias
        wide, rows = row_floats(round_up(op.cache.head_dim, 64)), block_size(op) * op.group + abi.INT8_ROWS
        return 3 * rows * wide + abi.INT8_ROWS * (3 * scores + wide) + abi.KEY_CHUNK * (wide // 4 + 4)
    return 2 * block_size(op) * op.group * row + abi.MOST_TILE_ROWS * (scores + row)


def _attention_buffers(op: ops.Attend, limits: Limits, threads: int) -> dict[Hashable, tuple[int, int]]:
    heads, count = op.cache.heads, partial_results(limits, threads)
    buffers: dict[Hashable, tuple[int, int]] = {"arrivals": (heads, 2 * count)}
    if op.rotation:
        buffers[ByPage(op.rotation)] = round_up(limits.context, abi.KEY_CHUNK) // PAGE, ByPage(op.rotation).width
    return buffers | {"partials": (heads, count * op.group * row_floats(op.cache.head_dim))}


@lowers(ops.Attend, _kernel("attend"), scratch=_attention_scratch, buffers=_attention_buffers)
def _attend(op: ops.Attend, at: Addresses) -> Array:
    bias = dict.fromkeys(ATTEND_INT8.names[len(ATTEND.names) :], 0)
    if op.key_bias and op.rotation:
        bias = at.rows(bias_queries=op.bias_queries, turns=ByPage(op.rotation))
        bias |= {"key_bias": at.weights.address(op.key_bias), "half": op.rotation.width // 2}
        bias |= {"paired": op.rotation.paired}
    return ATTEND_INT8(
        **bias,
        **_cache(op.cache, at),
        **at.rows(x=op.x, out=op.out, partials="partials", arrivals="arrivals"),
        **{"width": op.x.width, "group": op.group, "skip": op.skip, "scale": op.scale},
        window=op.cache.window or 2**31,
        cap=op.cap or 0.0,
        sinks=at.weights.address(op.sinks),
    )
