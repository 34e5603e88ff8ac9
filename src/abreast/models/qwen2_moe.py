"""Qwen1.5's and Qwen2's mixtures of experts, each with a shared expert."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import qwen_mixture, qwen_sparse_layers
from abreast.models.settings import qwen_windows
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(num_experts=60, num_experts_per_tok=4, num_key_value_heads=16, max_position_embeddings=32768)
    b = Blocks(config.with_defaults(moe_intermediate_size=1408, shared_expert_intermediate_size=5632))
    windows = qwen_windows(config, lambda index, bound: index % 2 == 0 and index < bound)
    h, bias = b.embedding(), config.flag("qkv_bias", True)
    for layer, window, sparse in zip(b.layers, windows, qwen_sparse_layers(b), strict=True):
        x = b.norm(h, f"{layer}.input_layernorm")
        h = b.add(h, b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, window=window))
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        h = b.add(h, qwen_mixture(b, x, f"{layer}.mlp") if sparse else b.gated_mlp(x, f"{layer}.mlp"))
    return b.finish(h)
