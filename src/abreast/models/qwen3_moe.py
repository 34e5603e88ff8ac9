"""Qwen3's mixtures of experts. Some layers may keep a plain MLP."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import qwen_mixture
from abreast.models.settings import one_window
from abreast.options.kinds import list_of, whole
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
    b = Blocks(config.with_defaults(max_position_embeddings=32768))
    plain = config.get("mlp_only_layers", list_of(whole(0), "a list of layers"), [])
    every, bias = config.count("decoder_sparse_step", 1), config.flag("attention_bias", False)
    window = one_window(config, 4096) if config.flag("use_sliding_window", False) else None
    h = b.embedding()
    for index, layer in enumerate(b.layers):
        x = b.norm(h, f"{layer}.input_layernorm")
        x = b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias, qk_norm=True, window=window)
        h = b.add(h, x)
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        if index in plain or (index + 1) % every:
            h = b.add(h, b.gated_mlp(x, f"{layer}.mlp"))
        else:
            h = b.add(h, qwen_mixture(b, x, f"{layer}.mlp", shared=False))
    return b.finish(h)
