"""Command R7B and Command A: Command R with a window in most layers, and no RoPE in the others."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.cohere import CohereBlocks
from abreast.models.settings import sliding_layers
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.refuse("use_parallel_block", True)
    config.refuse("use_gated_activation", True)
    config.refuse("position_embedding_type", "rope_gptj")
    config.refuse("order_of_interleaved_layers", "local_attn_first")
    b, window = CohereBlocks(config), config.count("sliding_window", 4096)
    period = config.count("sliding_window_pattern", config.count("_sliding_window_pattern", 4))
    h = b.embedding()
    for name, slides in zip(b.layers, sliding_layers(config, lambda index: (index + 1) % period > 0), strict=True):
        h = b.layer(h, name, window if slides else None, rope=slides)
    return b.finish(h, scale=config.number("logit_scale", 0.0625))
