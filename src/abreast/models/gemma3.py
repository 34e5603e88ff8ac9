"""Gemma 3: Gemma 2 with norms on queries and keys, more windows, and a RoPE for each type of layer. Text only."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import gemma2
from abreast.models.blocks import Blocks
from abreast.models.blocks.decoder import WITH_TOWERS
from abreast.models.rope_settings import rotation_and_context
from abreast.models.settings import sliding_layers, soft_cap
from abreast.program.program import Program

OTHER_TYPES = ("gemma3_text",)


def build(config: ModelConfig) -> Program:
    config.with_defaults(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6, rope_local_base_freq=1e4)
    b = Blocks(config.with_defaults(**gemma2.DEFAULTS), gain_plus=1.0, layer_type="full_attention")
    b.context = config.count("max_position_embeddings")  # it counts the stretch of the RoPE scaling already
    local, _ = rotation_and_context(config, b.head_dim, "sliding_attention", rope_theta=("rope_local_base_freq",))
    period = config.count("sliding_window_pattern", config.count("_sliding_window_pattern", 6))
    window = config.count("sliding_window", 4096)
    h = b.embedding(b.hidden**0.5)
    for name, slides in zip(b.layers, sliding_layers(config, lambda index: (index + 1) % period > 0), strict=True):
        own = {"window": window, "rotation": local} if slides else {}
        h = gemma2.layer(b, config, h, name, qk_norm=True, **own)
    return b.finish(h, soft_cap(config, "final_logit_softcapping", None), WITH_TOWERS, overflows_float16=True)
