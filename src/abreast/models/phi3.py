"""Phi-3, Phi-3.5 and Phi-4: Llama with fused layers, and RoPE that may be partial, or LongRoPE."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.settings import one_window
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    b = Blocks(config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5), partial=True)
    h, window = b.embedding(), one_window(config, None)
    if window and window >= b.context:  # as the models with a long context have
        window = None
    for layer in b.layers:
        x = b.norm(h, f"{layer}.input_layernorm")
        h = b.add(h, b.self_attention(x, f"{layer}.self_attn", fused="qkv_proj", window=window))
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        h = b.add(h, b.gated_mlp(x, f"{layer}.mlp", parts=("gate_up_proj", "down_proj")))
    return b.finish(h)
