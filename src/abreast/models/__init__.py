"""Model families. Each is a file named after the checkpoint's ``model_type``, whose ``build`` returns its program."""

from collections.abc import Callable

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError, brief
from abreast.models import gemma2, gemma3, gpt2, gpt_neox, llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from abreast.models.settings import refuse_unknown_maths
from abreast.program.program import Program

FAMILIES: dict[str, Callable[[ModelConfig], Program]] = {
    "gemma2": gemma2.build,
    "gemma3": gemma3.build,
    "gemma3_text": gemma3.build,
    "gpt2": gpt2.build,
    "gpt_neox": gpt_neox.build,
    "llama": llama.build,
    "ministral": mistral.build,
    "mistral": mistral.build,
    "mixtral": mixtral.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3_moe.build,
}


def build_program(config: ModelConfig) -> Program:
    family = config.raw("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise CheckpointError(
            f"{config.origin} has model_type {brief(family)}, which is not supported. Use a model of one of these "
            f"families: {', '.join(FAMILIES)}. Code from a checkpoint is never run, whatever trust_remote_code says."
        )
    program = FAMILIES[family](config)
    refuse_unknown_maths(config)
    return program
