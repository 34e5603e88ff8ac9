"""MiniCPM 1, 2 and 4: the maths of Granite, with multipliers that follow from the model's depth and width."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import granite
from abreast.models.blocks import Blocks
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.refuse("num_experts", 0)
    config.refuse("sparse_config")
    b = Blocks(config.with_defaults(tie_word_embeddings=True))
    residual = config.number("scale_depth", 1) / len(b.layers) ** 0.5
    logits = config.number("dim_model_base", 1) / b.hidden
    return granite.decoder(b, config.number("scale_emb", 1), residual, None, logits)
