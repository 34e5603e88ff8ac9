"""LFM2: gated short convolutions in most layers, and attention with normed queries and keys in the others."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.sizes import round_up
from abreast.models.blocks import Blocks
from abreast.models.blocks.recurrent import attending_layers, convolved
from abreast.options.kinds import list_of, real, whole
from abreast.program.program import Program

_ATTENTION_NORMS = "q_layernorm", "k_layernorm"


def build(config: ModelConfig) -> Program:
    config.with_defaults(max_position_embeddings=128000, num_key_value_heads=8, rope_theta=1e6, conv_L_cache=3)
    config.with_defaults(tie_word_embeddings=config.flag("tie_embedding", True))
    config.refuse("block_use_swiglu", True)
    b, width, bias = Blocks(config, eps=config.number("norm_eps", 1e-5)), _mlp(config), config.flag("conv_bias", False)
    attending = config.get("full_attn_idxs", list_of(whole(0), "a list of layers"), range(len(b.layers)))
    h = b.embedding()
    for layer, attends in zip(b.layers, attending_layers(config, "conv", lambda it: it in attending), strict=True):
        x = b.norm(h, f"{layer}.operator_norm")
        if not attends:
            before, after, x = b.linears(x, f"{layer}.conv.in_proj", [b.hidden] * 3, bias=bias)
            (x,) = convolved(b, [b.elementwise("x * y", x=before, y=x)], f"{layer}.conv.conv", "conv_L_cache", bias)
            x = b.linear(b.elementwise("x * y", x=after, y=x), f"{layer}.conv.out_proj", b.hidden, bias=bias)
        else:
            x = b.self_attention(x, f"{layer}.self_attn", qk_norm=True, norms=_ATTENTION_NORMS, out="out_proj")
        h = b.add(h, x)
        x = b.norm(h, f"{layer}.ffn_norm")
        h = b.add(h, b.gated_mlp(x, f"{layer}.feed_forward", width, function="silu", parts=("w1", "w3", "w2")))
    return b.finish(h, norm="model.embedding_norm")


def _mlp(config: ModelConfig) -> int:
    """The config may give the width that an MLP without a gate would have."""
    width = config.count("block_ff_dim", config.count("intermediate_size", 12288))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width, factor = max(1, 2 * width // 3), config.nullable("block_ffn_dim_multiplier", real(1e-3, 1e3), 1.0)
    return width if factor is None else round_up(max(1, int(factor * width)), config.count("block_multiple_of", 256))
