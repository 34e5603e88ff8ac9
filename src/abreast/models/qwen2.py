"""Qwen1.5, Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.settings import qwen_windows
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    b = Blocks(config.with_defaults(max_position_embeddings=32768))
    h = b.embedding()
    for layer, window in zip(b.layers, qwen_windows(config), strict=True):
        x = b.norm(h, f"{layer}.input_layernorm")
        h = b.add(h, b.self_attention(x, f"{layer}.self_attn", qkv_bias=True, window=window))
        h = b.add(h, b.gated_mlp(b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"))
    return b.finish(h)
