"""Mistral Small 3.1 and later, and Ministral 3: the language model inside a checkpoint with a vision tower."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError, brief
from abreast.models import ministral3, mistral
from abreast.models.blocks.decoder import WITH_TOWERS
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(tie_word_embeddings=True)
    if config.text_type == "ministral3":
        return ministral3.build(config, WITH_TOWERS)
    if config.text_type in (None, "mistral", "ministral"):
        return mistral.build(config, WITH_TOWERS)
    raise CheckpointError(
        f"The text_config of {config.origin} has model_type {brief(config.text_type)}, which is not supported. "
        "Use a mistral3 checkpoint whose language model is a mistral or a ministral3."
    )
