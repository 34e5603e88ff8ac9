"""Qwen3.5 and its successors: the gated delta rule in three layers of four, and gated attention. Text only."""

from collections.abc import Callable

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.decoder import WITH_TOWERS
from abreast.models.blocks.recurrent import attending_layers, gated_delta_net
from abreast.program.op import Value
from abreast.program.program import Program

OTHER_TYPES = ("qwen3_5_text",)
_NAMES = WITH_TOWERS._replace(unused=(*WITH_TOWERS.unused, "mtp.*", "model.mtp.*"))


def build(config: ModelConfig) -> Program:
    return decoder(config.with_defaults(num_key_value_heads=4), lambda b, x, name, _: b.gated_mlp(x, name))


def decoder(config: ModelConfig, mlp: Callable[[Blocks, Value, str, int], Value], fused: bool = False) -> Program:
    """``mlp`` is also given its layer's index. ``fused`` is that of ``gated_delta_net``."""
    config.with_defaults(max_position_embeddings=32768, head_dim=256, partial_rotary_factor=0.25)
    config.with_defaults(linear_num_key_heads=16, linear_key_head_dim=128, linear_conv_kernel_dim=4)
    b = Blocks(config.with_defaults(linear_num_value_heads=32, linear_value_head_dim=128), gain_plus=1.0, partial=True)
    config.refuse("attn_output_gate", True)
    config.refuse("output_gate_type", "swish", "silu")
    config.refuse("use_sliding_window", False)
    period, bias = config.count("full_attention_interval", 4), config.flag("attention_bias", False)
    attending = attending_layers(config, "linear_attention", lambda index: (index + 1) % period == 0)
    h = b.embedding()
    for index, layer in enumerate(b.layers):
        x = b.norm(h, f"{layer}.input_layernorm")
        if attending[index]:
            x = b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)
        else:
            x = gated_delta_net(b, x, f"{layer}.linear_attn", fused)
        h = b.add(h, x)
        h = b.add(h, mlp(b, b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", index))
    return b.finish(h, names=_NAMES)
