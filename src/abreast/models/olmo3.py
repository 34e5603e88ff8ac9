"""OLMo 3: OLMo 2 with a window in three layers of four. Only the others' RoPE is scaled."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import olmo2
from abreast.models.blocks import Blocks
from abreast.models.rope_settings import rotation_and_context
from abreast.models.settings import sliding_layers
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    b = Blocks(config.with_defaults(rms_norm_eps=1e-5, rope_theta=5e5), layer_type="full_attention")
    local, _ = rotation_and_context(config, b.head_dim, "sliding_attention")
    h, sliding = b.embedding(), {"window": config.count("sliding_window", 4096), "rotation": local}
    for name, slides in zip(b.layers, sliding_layers(config, lambda index: index % 4 < 3), strict=True):
        h = olmo2.layer(b, h, name, **(sliding if slides else {}))
    return b.finish(h)
