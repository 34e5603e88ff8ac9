"""Granite 4: Mamba2 in most layers, attention mostly without RoPE, multipliers, and experts beside a shared MLP."""

import math

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import gated_experts, route
from abreast.models.blocks.recurrent import STEP_LIMITS, attending_layers, mamba2
from abreast.models.settings import activation, quotient
from abreast.options.kinds import choice, whole
from abreast.program.op import Value
from abreast.program.program import Program

_SHARED_PARTS = "input_linear", "output_linear"


def build(config: ModelConfig) -> Program:
    config.with_defaults(num_local_experts=8, num_experts_per_tok=2, mamba_d_conv=4, mamba_n_groups=1)
    b = Blocks(config, rope=config.get("position_embedding_type", choice("rope", "nope"), "nope") == "rope")
    config.refuse("normalization_function", "rmsnorm")
    bias, scale = config.flag("attention_bias", False), config.number("attention_multiplier", 1.0)
    share, has_experts = config.number("residual_multiplier", 1.0), config.get("num_local_experts", whole(0)) > 0
    h = b.embedding(config.number("embedding_multiplier", 1.0))
    for layer, attends in zip(b.layers, attending_layers(config, "linear_attention", lambda _: False), strict=True):
        x = b.norm(h, f"{layer}.input_layernorm")
        if attends:
            x = b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias, scale=scale)
        else:
            x = _mamba(b, x, f"{layer}.mamba")
        h = b.residual(h, x, share)
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        y = b.gated_mlp(x, f"{layer}.shared_mlp", config.count("shared_intermediate_size", 1024), parts=_SHARED_PARTS)
        if has_experts:
            name = f"{layer}.block_sparse_moe"
            routing = route(b, x, f"{name}.router.layer", normalise=True)
            y = b.add(gated_experts(b, x, routing, f"{name}.experts", config.count("intermediate_size")), y)
        h = b.residual(h, y, share)
    return b.finish(h, scale=1 / config.number("logits_scaling", 1.0))


def _mamba(b: Blocks, x: Value, name: str) -> Value:
    config = b.config
    heads, width = config.count("mamba_n_heads", 128), config.count("mamba_expand", 2) * b.hidden
    dim = quotient(config, "mamba_expand times hidden_size", width, "mamba_n_heads", heads)
    config.refuse("mamba_d_head", "auto", dim)
    return mamba2(
        b,
        x,
        name,
        heads=heads,
        dim=dim,
        groups_key="mamba_n_groups",
        key_dim=config.count("mamba_d_state", 256),
        taps_key="mamba_d_conv",
        bias=config.flag("mamba_proj_bias", False),
        conv_bias=config.flag("mamba_conv_bias", True),
        function=activation(config, "hidden_act", "silu"),
        limits=config.get("time_step_limit", STEP_LIMITS, (0.0, math.inf)),
    )
