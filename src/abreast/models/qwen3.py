"""Qwen3: Llama with a norm on each head's query and key."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.settings import qwen_windows
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    b = Blocks(config.with_defaults(max_position_embeddings=32768, head_dim=128))
    h, bias = b.embedding(), config.flag("attention_bias", False)
    for layer, window in zip(b.layers, qwen_windows(config), strict=True):
        x = b.norm(h, f"{layer}.input_layernorm")
        x = b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
        h = b.add(h, x)
        h = b.add(h, b.gated_mlp(b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"))
    return b.finish(h)
