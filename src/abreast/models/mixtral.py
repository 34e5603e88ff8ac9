"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import gated_experts, route
from abreast.models.settings import one_window
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(num_experts=8, num_experts_per_tok=2)
    b = Blocks(config.with_defaults(max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e6))
    window, width = one_window(config, None), config.count("intermediate_size")
    h = b.embedding()
    for layer in b.layers:
        h = b.add(h, b.self_attention(b.norm(h, f"{layer}.input_layernorm"), f"{layer}.self_attn", window=window))
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        routing = route(b, x, f"{layer}.block_sparse_moe.gate", normalise=True)
        h = b.add(h, gated_experts(b, x, routing, f"{layer}.block_sparse_moe.experts", width, ("w1", "w3", "w2")))
    return b.finish(h)
