"""Checks the ``quantization`` option against the checkpoint, and chooses the layers to quantize as it loads."""

import math

from abreast.checkpoint.base import Quantization
from abreast.checkpoint.quantized.at_load import QuantizedAtLoad
from abreast.core.errors import CheckpointError, ConfigError
from abreast.options.config import EngineConfig
from abreast.program.op import Axis, Split, Value
from abreast.program.ops import Embed, Experts, HeadLinear, Linear, Store, StoreLatent
from abreast.program.ops.recurrent import Scan
from abreast.program.program import Program
from abreast.weights.source import QUANTIZED, WeightSource

_AT_LOAD = {"int8": 8, "int4": 4}
_SHARE_AT_8_BITS = 1 / 8
"""int4 takes 4.5 bits a weight with its scales, and int8 takes 8.5. This much of the latter makes 5."""


def bits_at_load(config: EngineConfig, scheme: Quantization | None) -> int | None:
    asked = config.quantization
    if scheme is None and asked is not None and asked not in _AT_LOAD:
        raise ConfigError(
            f"quantization={asked!r} is for a checkpoint that is stored so, and {config.model} is not quantized. Use "
            "quantization='int8' or 'int4' to quantize it as it loads, or leave the option out."
        )
    if scheme is None or (asked in _AT_LOAD and config.load_format != "dummy"):
        return _AT_LOAD.get(asked or "")
    if asked not in (None, scheme.method, *_AT_LOAD) and (asked, scheme.method) != ("fp8", "compressed-tensors"):
        raise ConfigError(
            f"quantization={asked!r} does not fit {config.model}, which is already quantized with {scheme.method}. "
            "Leave the option out: that is detected."
        )
    return scheme.bits if config.load_format == "dummy" else None


def quantized(program: Program, source: WeightSource, bits: int | None) -> WeightSource:
    """The embedding and the head take 8 bits at the least. Routers, gates and positions are small, and stay.

    So do the layers that a quantized checkpoint has left in 16 bits, which its makers chose. Those of MXFP4 are all
    but the experts, and are quantized.
    """
    _check_uniform(program, source)
    if bits is None:
        return source
    scores = {value for op in program.body if op.split is Split.REPLICATED for value in op.inputs}
    scores |= {gate for op in program.body if isinstance(op, Scan) for gate in op.gates}
    layers = [op for op in program.body if op.axis is Axis.OUTPUTS and op.output not in scores]
    layers = [op for op in layers if len(op.matrices[0].rows) > 1]  # the gate of a shared expert is a router too
    ends = [*program.head, *(op for op in program.body if isinstance(op, Embed) and op.by == "tokens")]
    at_ends = {weight.name: "i8" for op in ends for weight in op.matrices}
    if {source.dtype(weight) for op in layers for weight in op.matrices} & (QUANTIZED.keys() - {"f4"}):
        return QuantizedAtLoad(source, at_ends)
    dtypes = {weight.name: f"i{bits}" for op in layers for weight in op.matrices}
    sizes = {weight.name: math.prod(weight.shape) for op in layers for weight in op.matrices}
    room = _SHARE_AT_8_BITS * sum(sizes.values())
    for names in _values_and_keys(program):
        if (room := room - sum(sizes[name] for name in names)) >= 0:
            dtypes |= dict.fromkeys(names, "i8")
    return QuantizedAtLoad(source, dtypes | at_ends)


def _values_and_keys(program: Program) -> tuple[set[str], set[str]]:
    """The tensors that make them. They are small, and of all layers they lose by far the most for their size."""
    makers = {op.output: op for op in program.body}

    def tensor(value: Value) -> str:
        op = makers[value]
        return op.weight.name if isinstance(op, Linear) else tensor(op.inputs[0])

    stores = [op for op in program.body if isinstance(op, Store)]
    latents = {tensor(op.latent) for op in program.body if isinstance(op, StoreLatent)}
    expansions = {op.heads[0].name for op in program.body if isinstance(op, HeadLinear)}
    return {tensor(op.values) for op in stores} | latents, {tensor(op.keys) for op in stores} | expansions


def _check_uniform(program: Program, source: WeightSource) -> None:
    for table in (op.table for op in program.body if isinstance(op, Embed)):
        if source.dtype(table) == "f8" or source.order(table) is not None:
            raise CheckpointError(
                f"{table.name} is stored in float8, or with its columns out of order, which is not supported for an "
                "embedding. Use a checkpoint that leaves it in 16 bits."
            )
    for op in program.body:
        if isinstance(op, Experts):
            dtypes = [source.dtype(weight) for weight in op.matrices]
            groupings = [source.grouping(it)[:3] if source.dtype(it) in QUANTIZED else None for it in op.matrices]
            if len(set(zip(dtypes, groupings, strict=True))) > 1:
                raise CheckpointError(
                    f"{op.matrices[0].name} and the same tensor of the other experts are stored in different ways, "
                    "which is not supported. Use a checkpoint that quantizes the experts of a layer alike."
                )
