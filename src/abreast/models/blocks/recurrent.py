"""Layers that carry a recurrent state."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.models.blocks.decoder import Blocks
from abreast.models.settings import activation, layer_count, quotient
from abreast.options.kinds import Kind, choice, list_of, real, whole
from abreast.program.op import Value
from abreast.program.ops import Conv, GatedDelta, SelectiveScan
from abreast.weights.view import Weight

_MOST_TAPS = 64


def first_layers(config: ModelConfig, key: str, kinds: list[str]) -> list[str]:
    """Of the ``kinds`` that ``key`` lists, since an override may keep fewer layers than a checkpoint has."""
    if len(kinds) < (count := layer_count(config)):
        raise CheckpointError(f"In {config.origin}, {key} lists {len(kinds)} of the {count} layers. Fix it.")
    return kinds[:count]


def attending_layers(config: ModelConfig, other: str, usually: Callable[[int], bool]) -> list[bool]:
    """By ``layer_types``, which calls the rest ``other``. Without it, the family's own rule decides from the index."""
    kind = choice("full_attention", other, attention="full_attention", mamba="linear_attention")
    kinds = config.get("layer_types", list_of(kind, f"a list of full_attention and {other}"), None)
    if kinds is None:
        return [usually(index) for index in range(layer_count(config))]
    return [kind != other for kind in first_layers(config, "layer_types", kinds)]


def convolved(
    b: Blocks, parts: Sequence[Value], name: str, taps_key: str, bias: bool, function: str | None = None
) -> list[Value]:
    """One stored convolution has the channels of all ``parts``, side by side."""
    widths, count = [part.width for part in parts], b.config.get(taps_key, whole(2, _MOST_TAPS))
    stored = Weight.vector(f"{name}.weight", sum(widths), 1, count)
    taps = zip(*(stored.regrouped((tap,), count).split(widths) for tap in range(count)), strict=True)
    biases = Weight.whole(f"{name}.bias", sum(widths)).split(widths)
    return [
        b.emit(Conv, part.width, part, b.new_layer(), own, offsets if bias else None, function)
        for part, own, offsets in zip(parts, taps, biases, strict=True)
    ]


def _by_head(name: str, heads: int, *tensors: str) -> list[Weight]:
    return [Weight.whole(f"{name}.{tensor}", heads).in_float32() for tensor in tensors]


def gated_delta_net(b: Blocks, x: Value, name: str, fused: bool = False) -> Value:
    """If it is ``fused``, two tensors hold all projections, grouped by key head."""
    config = b.config
    key_heads, heads = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    key_dim, dim = config.count("linear_key_head_dim"), config.count("linear_value_head_dim")
    group = quotient(config, "linear_num_value_heads", heads, "linear_num_key_heads", key_heads)
    if fused:
        widths = key_dim, key_dim, group * dim, group * dim
        *qkv, gate = b.linears(x, f"{name}.in_proj_qkvz", widths, bias=False, repeats=key_heads)
        strengths, steps = b.linears(x, f"{name}.in_proj_ba", (group, group), bias=False, repeats=key_heads)
    else:
        qkv = b.linears(x, f"{name}.in_proj_qkv", (key_heads * key_dim, key_heads * key_dim, heads * dim), bias=False)
        gate = b.linear(x, f"{name}.in_proj_z", heads * dim)
        strengths, steps = (b.linear(x, f"{name}.in_proj_{part}", heads) for part in "ba")
    qkv = convolved(b, qkv, f"{name}.conv1d", "linear_conv_kernel_dim", False, activation(config, "hidden_act", "silu"))
    decay = _by_head(name, heads, "A_log", "dt_bias")
    x = b.emit(GatedDelta, heads * dim, *qkv, steps, b.new_layer(), *decay, key_dim, group, 0, strengths)
    return b.linear(b.gated(gate, b.rms_norm(x, f"{name}.norm", b.eps, dim), "silu"), f"{name}.out_proj", b.hidden)


def _step_limit(value: Any) -> float:
    """Plain JSON has no infinity, so transformers 5 writes an object for it, and some tools a null."""
    return math.inf if value in (math.inf, None, {"__float__": "Infinity"}) else float(real(0).convert(value))


def _step_limits(value: Any) -> tuple[float, float]:
    least, most = map(_step_limit, value)
    if not least < most:
        raise ValueError
    return least, most


STEP_LIMITS = Kind("a least and a most step, such as [0.0, Infinity]", _step_limits)


def mamba2(
    b: Blocks,
    x: Value,
    name: str,
    *,
    heads: int,
    dim: int,
    groups_key: str,
    key_dim: int,
    taps_key: str,
    bias: bool,
    conv_bias: bool,
    function: str,
    limits: tuple[float, float],
) -> Value:
    """The heads of a group share B and C, and are normed together."""
    groups = b.config.count(groups_key)
    group = quotient(b.config, "the number of Mamba heads", heads, groups_key, groups)
    widths = heads * dim, heads * dim, groups * key_dim, groups * key_dim, heads
    gate, *parts, steps = b.linears(x, f"{name}.in_proj", widths, bias=bias)
    values, keys, queries = convolved(b, parts, f"{name}.conv1d", taps_key, conv_bias, function)
    *decay, direct = _by_head(name, heads, "A_log", "dt_bias", "D")
    inputs = queries, keys, values, steps
    x = b.emit(SelectiveScan, heads * dim, *inputs, b.new_layer(), *decay, key_dim, group, 0, direct, *limits)
    x = b.rms_norm(b.gated(gate, x, "silu"), f"{name}.norm", b.eps, group * dim, shared=False)
    return b.linear(x, f"{name}.out_proj", b.hidden, bias=bias)
