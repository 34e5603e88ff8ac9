"""SmolLM3: Llama in which some layers have no RoPE."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.models.blocks import Blocks
from abreast.models.settings import windows
from abreast.options.kinds import list_of, whole
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6)
    b = Blocks(config.with_defaults(tie_word_embeddings=True))
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    period = config.count("no_rope_layer_interval", 4)
    usual = [(index + 1) % period > 0 for index in range(len(b.layers))]
    # In spite of its name, the list has a 1 for each layer that does have RoPE.
    has_rope = config.get("no_rope_layers", list_of(whole(0, 1), "a list of 0 and 1"), usual)
    if len(has_rope) < len(b.layers):
        raise CheckpointError(f"no_rope_layers in {config.origin} needs an entry for each layer. Fix it.")
    slides = config.flag("use_sliding_window", False)  # it counts only where layer_types is missing
    sizes = windows(config, 0, lambda index: slides and not has_rope[index])
    h = b.embedding()
    for layer, window, rope in zip(b.layers, sizes, map(bool, has_rope), strict=False):
        x = b.norm(h, f"{layer}.input_layernorm")
        h = b.add(h, b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias, rope=rope, window=window))
        h = b.add(h, b.gated_mlp(b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", bias=mlp_bias))
    return b.finish(h)
