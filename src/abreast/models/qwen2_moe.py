"""Qwen1.5's and Qwen2's mixtures of experts, each with a shared expert."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import qwen_mixture, qwen_sparse_layers
from abreast.models.settings import sliding_layers
from abreast.options.kinds import whole
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(num_experts=60, num_experts_per_tok=4, num_key_value_heads=16, max_position_embeddings=32768)
    b = Blocks(config.with_defaults(moe_intermediate_size=1408, shared_expert_intermediate_size=5632))
    size, last = config.get("sliding_window", whole(0), 4096), config.get("max_window_layers", whole(0), 28)
    window = size if config.flag("use_sliding_window", False) and size else None
    sliding, bias = sliding_layers(config, lambda index: index % 2 == 0 and index < last), config.flag("qkv_bias", True)
    h = b.embedding()
    for layer, slides, sparse in zip(b.layers, sliding, qwen_sparse_layers(b), strict=True):
        x = b.norm(h, f"{layer}.input_layernorm")
        h = b.add(h, b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, window=window if slides else None))
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        h = b.add(h, qwen_mixture(b, x, f"{layer}.mlp") if sparse else b.gated_mlp(x, f"{layer}.mlp"))
    return b.finish(h)
