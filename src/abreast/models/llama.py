"""Llama 2, Llama 3 and SmolLM2."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.refuse("sliding_window")
    b, bias, mlp_bias = Blocks(config), config.flag("attention_bias", False), config.flag("mlp_bias", False)
    h = b.embedding()
    for layer in b.layers:
        x = b.norm(h, f"{layer}.input_layernorm")
        h = b.add(h, b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias))
        h = b.add(h, b.gated_mlp(b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", bias=mlp_bias))
    return b.finish(h)
