"""Qwen3's mixtures of experts. Some layers may keep a plain MLP."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import qwen_mixture, qwen_sparse_layers
from abreast.models.settings import one_window
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    b = Blocks(config.with_defaults(max_position_embeddings=32768))
    bias = config.flag("attention_bias", False)
    window = one_window(config, 4096) if config.flag("use_sliding_window", False) else None
    h = b.embedding()
    for layer, sparse in zip(b.layers, qwen_sparse_layers(b), strict=True):
        x = b.norm(h, f"{layer}.input_layernorm")
        x = b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
        h = b.add(h, x)
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        h = b.add(h, qwen_mixture(b, x, f"{layer}.mlp", shared=False) if sparse else b.gated_mlp(x, f"{layer}.mlp"))
    return b.finish(h)
