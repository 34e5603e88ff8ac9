"""GLM-4-0414 and GLM-Z1: GLM-4 with a norm after each branch."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import glm
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    return glm.build(config, sandwich=True)
