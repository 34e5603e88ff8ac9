"""MiniMax M2: Mixtral with sigmoid routing, norms over all queries and all keys, and RoPE on part of each head."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import expert_count, gated_experts, route
from abreast.options.kinds import list_of, whole
from abreast.program.program import Program
from abreast.weights.view import TensorNames

_ONLY = {
    **{"scoring_func": "sigmoid", "use_routing_bias": True, "shared_intermediate_size": 0},
    **{"use_qk_norm": True, "qk_norm_type": "per_layer", "sliding_window": None},
}
"""Settings of its makers' code, with the values that the published checkpoints have."""
_KINDS = list_of(whole(0), "a list of numbers")


def build(config: ModelConfig) -> Program:
    config.with_defaults(num_experts=256, num_experts_per_tok=8, num_key_value_heads=8, head_dim=128, rope_theta=5e6)
    head_dim = config.count("head_dim")
    share = (config.count("rotary_dim", head_dim, head_dim) + 0.5) / head_dim  # so that it is not rounded down
    b = Blocks(config.with_defaults(max_position_embeddings=196608, partial_rotary_factor=share), partial=True)
    for key, value in _ONLY.items():
        config.refuse(key, value)
    config.refuse("attn_type_list", [1] * len(config.get("attn_type_list", _KINDS, [])))  # 0 is linear attention
    h, width = b.embedding(), config.count("intermediate_size")
    for layer in b.layers:
        h = b.add(h, b.self_attention(b.norm(h, f"{layer}.input_layernorm"), f"{layer}.self_attn", qk_norm="row"))
        x, name = b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.block_sparse_moe"
        bias = b.vector(f"{name}.e_score_correction_bias", expert_count(b)).in_float32()
        routing = route(b, x, f"{name}.gate", scoring="sigmoid", bias=bias, normalise=True)
        h = b.add(h, gated_experts(b, x, routing, f"{name}.experts", width, ("w1", "w3", "w2")))
    return b.finish(h, names=TensorNames(unused=("model.mtp*", f"model.layers.{len(b.layers)}.*")))
