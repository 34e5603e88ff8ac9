"""Gemma 2: norms before and after each branch, a window in every other layer, and soft caps."""

from typing import Any

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.settings import activation, soft_cap, windows
from abreast.program.op import Value
from abreast.program.program import Program

DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
"""Published configs leave out what equals these."""


def build(config: ModelConfig) -> Program:
    b = Blocks(config.with_defaults(**DEFAULTS, vocab_size=256000, max_position_embeddings=8192), gain_plus=1.0)
    h, cap = b.embedding(b.hidden**0.5), soft_cap(config, "attn_logit_softcapping", 50.0)
    for name, window in zip(b.layers, windows(config, 4096, lambda index: index % 2 == 0), strict=True):
        h = layer(b, config, h, name, window=window, cap=cap)
    return b.finish(h, soft_cap(config, "final_logit_softcapping", 30.0), overflows_float16=True)


def layer(b: Blocks, config: ModelConfig, h: Value, name: str, **attention: Any) -> Value:
    bias, scale = config.flag("attention_bias", False), config.number("query_pre_attn_scalar", 256) ** -0.5
    x = b.norm(h, f"{name}.input_layernorm")
    x = b.self_attention(x, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, scale=scale, **attention)
    h = b.add(h, b.norm(x, f"{name}.post_attention_layernorm"))
    x = b.norm(h, f"{name}.pre_feedforward_layernorm")
    x = b.gated_mlp(x, f"{name}.mlp", function=activation(config, "hidden_activation", "gelu_tanh"))
    return b.add(h, b.norm(x, f"{name}.post_feedforward_layernorm"))
