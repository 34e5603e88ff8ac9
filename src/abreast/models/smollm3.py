"""SmolLM3: Llama in which some layers have no RoPE."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.models.blocks import Blocks
from abreast.models.settings import windows
from abreast.options.kinds import list_of, whole
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    b = Blocks(config.with_defaults(max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True))
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    period = config.count("no_rope_layer_interval", 4)
    usual = [(index + 1) % period > 0 for index in range(len(b.layers))]
    # In spite of its name, the list has a 1 for each layer that does have RoPE.
    has_rope = config.get("no_rope_layers", list_of(whole(0, 1), "a list of 0 and 1"), usual)
    if len(has_rope) < len(b.layers):
        raise CheckpointError(f"no_rope_layers in {config.origin} needs an entry for each layer. Fix it.")
    sizes, slides = windows(config, 0, lambda index: not has_rope[index]), config.flag("use_sliding_window", False)
    h = b.embedding()
    for index, layer in enumerate(b.layers):
        x, rope = b.norm(h, f"{layer}.input_layernorm"), bool(has_rope[index])
        window = sizes[index] if slides else None
        h = b.add(h, b.self_attention(x, f"{layer}.self_attn", qkv_bias=bias, out_bias=bias, rope=rope, window=window))
        h = b.add(h, b.gated_mlp(b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp", bias=mlp_bias))
    return b.finish(h)
