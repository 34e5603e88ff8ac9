"""The ops that write and read the KV cache."""

from collections.abc import Hashable

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.memory import address, head_bytes, row_floats
from abreast.backends.cpu.registry.entries import lowers
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.runtime.query_blocks import partial_results
from abreast.core.step import Array
from abreast.program import ops
from abreast.program.op import Paged

_CACHE = Record("cache page_bytes head_bytes head_dim table")
"""``table`` is the layer's group among the frame's slots and page tables."""
STORE = Record("keys keys_row values values_row width", base=_CACHE)
ATTEND = Record(
    "x x_row out out_row width group skip window sinks partials partials_row arrivals arrivals_row", "scale cap", _CACHE
)
"""``partials`` holds each KV head's results by chunk of keys, and ``arrivals`` counts the chunks that are done."""


def _cache(cache: Paged, at: Addresses) -> dict[str, int]:
    pages = at.cache[cache]
    sizes = {"page_bytes": pages.shape[1], "head_bytes": head_bytes(cache.head_dim), "head_dim": cache.head_dim}
    return {"cache": address(pages), "table": at.program.group(cache), **sizes}


@lowers(ops.Store, "attention.write", case=None)
def _store(op: ops.Store, at: Addresses) -> Array:
    return STORE(**_cache(op.cache, at), **at.rows(keys=op.keys, values=op.values), width=op.keys.width)


def _attention_scratch(op: ops.Attend) -> int:
    """A block's queries and sums, and a tile's scores and results."""
    row = row_floats(op.cache.head_dim)
    return 2 * abi.QUERY_BLOCK * op.group * row + abi.MOST_TILE_ROWS * (row_floats(abi.KEY_CHUNK) + row)


def _attention_buffers(op: ops.Attend, limits: Limits, threads: int) -> dict[Hashable, tuple[int, int]]:
    heads, count = op.cache.heads, partial_results(limits, threads)
    return {"partials": (heads, count * op.group * row_floats(op.cache.head_dim)), "arrivals": (heads, 2 * count)}


@lowers(ops.Attend, "attention.attend", scratch=_attention_scratch, buffers=_attention_buffers)
def _attend(op: ops.Attend, at: Addresses) -> Array:
    return ATTEND(
        **_cache(op.cache, at),
        **at.rows(x=op.x, out=op.out, partials="partials", arrivals="arrivals"),
        **{"width": op.x.width, "group": op.group, "skip": op.skip, "scale": op.scale},
        window=op.cache.window or 2**31,
        cap=op.cap or 0.0,
        sinks=at.weights.address(op.sinks),
    )
