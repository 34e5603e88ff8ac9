"""GLM-4 and GLM-Edge: paired RoPE on part of each head, and one layer for the gate and the up projection."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.program.program import Program

DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1.5625e-7,
    "partial_rotary_factor": 0.5,
}


def build(config: ModelConfig, sandwich: bool = False) -> Program:
    """A ``sandwich`` has a norm after each branch too."""
    config.refuse("sliding_window")
    b = Blocks(config.with_defaults(**DEFAULTS), partial=True, paired=True)
    h, bias = b.embedding(), config.flag("attention_bias", True)
    for layer in b.layers:
        x = b.self_attention(b.norm(h, f"{layer}.input_layernorm"), f"{layer}.self_attn", qkv_bias=bias)
        h = b.add(h, b.norm(x, f"{layer}.post_self_attn_layernorm") if sandwich else x)
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        x = b.gated_mlp(x, f"{layer}.mlp", parts=("gate_up_proj", "down_proj"))
        h = b.add(h, b.norm(x, f"{layer}.post_mlp_layernorm") if sandwich else x)
    return b.finish(h)
