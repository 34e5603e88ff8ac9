"""The ops of latent attention."""

from collections.abc import Hashable
from dataclasses import replace

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.abi import Record
from abreast.backends.cpu.memory import address, row_floats
from abreast.backends.cpu.quantize_rows import QuantizeRows, with_quantized_rows
from abreast.backends.cpu.registry.entries import entry, lowers
from abreast.backends.cpu.registry.matrices import QUANTIZE, multiplier, with_few_inputs
from abreast.backends.cpu.runtime.addresses import Addresses
from abreast.backends.cpu.runtime.query_blocks import partial_results
from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import Array
from abreast.program import ops
from abreast.program.op import PagedLatent, Value
from abreast.program.program import Program
from abreast.weights.source import LARGEST_GROUP, WeightSource

PASS_ROWS = 48
"""The rows that a thread takes at a time: whole tiles of 6 or 8, whose operands stay in the core's own cache."""
_MOST_HEADS, _FEWEST_HEADS = 16, 8
"""Of a unit of attention. They share the reading and transposing of a key, which costs as much as one more head."""

HEAD_LINEAR = Record("kernel quantizer quantize codes_row width stride parts", base=abi.MATMUL)
"""``kernel`` multiplies for each head, whose matrices have ``width`` outputs and lie ``stride`` apart.

For integer weights, ``quantizer`` first makes rows of ``codes_row`` bytes, as the record at ``quantize`` says.
A unit is one of the ``parts`` of a head's outputs."""
RECORDS_BYTES = round_up(abi.MATMUL.size + QUANTIZE.size + abi.FRAME.size, abi.LINE)
"""A thread's scratch begins with its own records for those two kernels."""

_CACHE = Record("cache page_bytes table latent head_dim")
STORE_LATENT = Record("x x_row rotated rotated_row", base=_CACHE)
ATTEND_LATENT = Record(
    "x x_row rotated rotated_row out out_row heads groups partials partials_row arrivals arrivals_row", "scale", _CACHE
)
"""The heads are cut into ``groups``, each with a row of ``partials`` and of ``arrivals``, as a KV head has."""


def _quantizing(op: ops.HeadLinear, source: WeightSource) -> QuantizeRows | None:
    """What a linear layer with one head's matrix would have before it."""
    layer = ops.Linear(Value(1, op.grain), Value(0, op.heads[0].columns), op.heads[0], None)
    first = with_quantized_rows(Program((layer,), (), 1), source).body[0]
    return first if isinstance(first, QuantizeRows) else None


def _head_kernels(op: ops.HeadLinear, source: WeightSource) -> list[str]:
    before = _quantizing(op, source)
    return ["head_linear.linear", *multiplier(op, source), *(entry(before).kernels(before, source) if before else ())]


def _codes_floats(op: ops.HeadLinear) -> int:
    """In any form: at most a float for each input, padded to a whole group, and half as much again in headers."""
    return row_floats(3 * (op.heads[0].columns + LARGEST_GROUP) // 2)


def _head_scratch(op: ops.HeadLinear) -> int:
    """The records, a pass of results and of quantized rows, and a row for the quantizer's own use."""
    return RECORDS_BYTES // 4 + PASS_ROWS * row_floats(op.grain) + (PASS_ROWS + 1) * _codes_floats(op)


def _parts(op: ops.HeadLinear, threads: int) -> int:
    """As few as give each thread two units, since each part quantizes the head's inputs anew."""
    return min(ceil_div(op.grain, abi.UNIT), ceil_div(2 * threads, len(op.heads)))


def _small_head_linear(op: ops.HeadLinear, source: WeightSource) -> ops.HeadLinear:
    heads = tuple(with_few_inputs(matrix.part(0, 64), source) for matrix in op.heads[:3])
    out, x = replace(op.out, width=len(heads) * len(heads[0].rows)), replace(op.x, width=len(heads) * heads[0].columns)
    return ops.HeadLinear(out, x, heads)


@lowers(
    ops.HeadLinear, _head_kernels, scratch=_head_scratch, case=_small_head_linear,
    units=lambda op, threads: len(op.heads) * _parts(op, threads),
)  # fmt: skip
def _head_linear(op: ops.HeadLinear, at: Addresses) -> Array:
    packed, (_, kernel, *quantizer) = at.packed(op.heads[0]), _head_kernels(op, at.source)
    quantizing = dict.fromkeys(("quantizer", "quantize", "codes_row"), 0)
    if (before := _quantizing(op, at.source)) and (lower := entry(before).lower):
        assert row_floats(before.out.width) <= _codes_floats(op)
        # The kernel fills in the addresses of the rows.
        record = lower(before, replace(at, buffers=dict.fromkeys((before.x, before.out), at.buffers[op.x])))
        quantizing = {"quantizer": at.kernels[quantizer[0]], "quantize": at.keep(record)}
        quantizing["codes_row"] = 4 * row_floats(before.out.width)
    return HEAD_LINEAR(
        **packed,
        **quantizing,
        **at.rows(x=op.x, out=op.out),
        **{"bias": 0, "width": op.grain, "stride": 2 * packed["half"], "parts": _parts(op, at.threads)},
        kernel=at.kernels[kernel],
    )


def _cache(cache: PagedLatent, at: Addresses) -> dict[str, int]:
    pages = at.cache[cache]
    sizes = {"page_bytes": pages.shape[1], "latent": cache.latent, "head_dim": cache.head_dim}
    return {"cache": address(pages), "table": at.program.group(cache), **sizes}


@lowers(ops.StoreLatent, "latent_attention.write", case=None)
def _store(op: ops.StoreLatent, at: Addresses) -> Array:
    return STORE_LATENT(**_cache(op.cache, at), **at.rows(x=op.latent, rotated=op.rotated))


def _groups(op: ops.AttendLatent, threads: int) -> int:
    """Smaller groups pay where one decoding sequence would leave several threads idle."""
    return max(ceil_div(op.group, _MOST_HEADS), min(op.group // _FEWEST_HEADS, threads // 2))


def _attention_scratch(op: ops.AttendLatent) -> int:
    """A unit of transposed latents in f16, and for each row of a pass its query, scores, result and sum."""
    row = row_floats(op.cache.head_dim) + row_floats(abi.KEY_CHUNK) + 2 * row_floats(op.cache.latent)
    return abi.KEY_CHUNK * abi.UNIT // 2 + PASS_ROWS * row


def _attention_buffers(op: ops.AttendLatent, limits: Limits, threads: int) -> dict[Hashable, tuple[int, int]]:
    groups, count = _groups(op, threads), partial_results(limits, threads)
    floats = count * ceil_div(op.group, groups) * row_floats(op.cache.latent)
    return {"partials": (groups, floats), "arrivals": (groups, 2 * count)}


@lowers(
    ops.AttendLatent, "latent_attention.attend", scratch=_attention_scratch, buffers=_attention_buffers, units=_groups
)
def _attend(op: ops.AttendLatent, at: Addresses) -> Array:
    return ATTEND_LATENT(
        **_cache(op.cache, at),
        **at.rows(x=op.x, rotated=op.rotated, out=op.out, partials="partials", arrivals="arrivals"),
        **{"heads": op.group, "groups": _groups(op, at.threads), "scale": op.scale},
    )
