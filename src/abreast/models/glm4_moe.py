"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with plain attention whose RoPE turns half of each head."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import deepseek_mixture, route_v3
from abreast.options.kinds import whole
from abreast.program.program import Program
from abreast.weights.view import TensorNames


def build(config: ModelConfig) -> Program:
    config.with_defaults(n_routed_experts=128, num_experts_per_tok=8, n_shared_experts=1, moe_intermediate_size=1408)
    config.with_defaults(max_position_embeddings=131072, rms_norm_eps=1e-5, partial_rotary_factor=0.5)
    config.with_defaults(num_key_value_heads=8)
    b, dense = Blocks(config, partial=True), config.get("first_k_dense_replace", whole(0), 1)
    bias, qk_norm = config.flag("attention_bias", False), config.flag("use_qk_norm", False)
    h = b.embedding()
    for index, layer in enumerate(b.layers):
        x = b.norm(h, f"{layer}.input_layernorm")
        h = b.add(h, b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, qk_norm=qk_norm))
        x, mlp = b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"
        h = b.add(h, b.gated_mlp(x, mlp) if index < dense else deepseek_mixture(b, x, mlp, route_v3))
    # One more layer follows the last, to predict a further token.
    return b.finish(h, names=TensorNames(unused=(f"model.layers.{len(b.layers)}.*",)))
