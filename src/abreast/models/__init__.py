"""Model families. Each is a file named after the checkpoint's ``model_type``, whose ``build`` returns its program.

A file's ``OTHER_TYPES`` are the further values of ``model_type`` that it serves.
"""

import importlib
import pkgutil

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError, brief
from abreast.models.settings import refuse_unknown_maths
from abreast.program.program import Program

_FILES = {it.name: importlib.import_module(f"{__name__}.{it.name}") for it in pkgutil.iter_modules(__path__)}
FAMILIES = {
    model_type: file
    for name, file in _FILES.items()
    if hasattr(file, "build")
    for model_type in (name, *getattr(file, "OTHER_TYPES", ()))
}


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
