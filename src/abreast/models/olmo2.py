"""OLMo 2: norms after the branches and not before, and on whole rows of queries and keys."""

from typing import Any

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.program.op import Value
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.refuse("sliding_window")
    b = Blocks(config.with_defaults(rms_norm_eps=1e-5))
    h = b.embedding()
    for name in b.layers:
        h = layer(b, h, name)
    return b.finish(h)


def layer(b: Blocks, h: Value, name: str, **attention: Any) -> Value:
    bias = b.config.flag("attention_bias", False)
    x = b.self_attention(h, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, qk_norm="row", **attention)
    h = b.add(h, b.norm(x, f"{name}.post_attention_layernorm"))
    return b.add(h, b.norm(b.gated_mlp(h, f"{name}.mlp"), f"{name}.post_feedforward_layernorm"))
