"""Granite 3 and 4 without experts or Mamba: Llama with four multipliers."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    keys = "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"
    embedding, residual, scores, divisor = (config.number(key, 1) for key in keys)
    return decoder(Blocks(config), embedding, residual, scores, 1 / divisor)


def decoder(b: Blocks, embedding: float, residual: float, scores: float | None, logits: float) -> Program:
    """Llama, with a multiplier for each of these."""
    b.config.refuse("sliding_window")
    bias, mlp_bias = b.config.flag("attention_bias", False), b.config.flag("mlp_bias", False)
    h = b.embedding(embedding)
    for layer in b.layers:
        x = b.norm(h, f"{layer}.input_layernorm")
        x = b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias, scale=scores)
        h = b.residual(h, x, residual)
        x = b.gated_mlp(b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", bias=mlp_bias)
        h = b.residual(h, x, residual)
    return b.finish(h, scale=logits)
