"""Model families. Each is a file named after the checkpoint's ``model_type``, whose ``build`` returns its program."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError, brief
from abreast.models import gemma2, gemma3, gpt2, gpt_neox, llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from abreast.models.settings import refuse_unknown_maths
from abreast.program.program import Program

_FILES = gemma2, gemma3, gpt2, gpt_neox, llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
FAMILIES = {file.__name__.rpartition(".")[2]: file for file in _FILES} | {"gemma3_text": gemma3, "ministral": mistral}


def build_program(config: ModelConfig) -> Program:
    family = config.raw("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        known = ", ".join(sorted(FAMILIES))
        raise CheckpointError(
            f"{config.origin} has model_type {brief(family)}, which is not supported. Use a model of one of these "
            f"families: {known}. Code from a checkpoint is never run, whatever trust_remote_code says."
        )
    program: Program = FAMILIES[family].build(config)
    refuse_unknown_maths(config)
    return program
