"""Model families. Each is a file named after the checkpoint's ``model_type``, whose ``build`` returns its program.

A file's ``OTHER_TYPES`` are the further values of ``model_type`` that it serves. The encoders are in ``bert.py``.
"""

import difflib
import importlib
import pkgutil

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError, brief
from abreast.models.bert import ENCODER_TYPES as ENCODER_TYPES
from abreast.models.bert import build_encoder
from abreast.models.settings import refuse_unknown_maths
from abreast.options.names import REFUSED
from abreast.program.program import Program

_FILES = {it.name: importlib.import_module(f"{__name__}.{it.name}") for it in pkgutil.iter_modules(__path__)}
FAMILIES = {
    model_type: file
    for name, file in _FILES.items()
    if hasattr(file, "build")
    for model_type in (name, *getattr(file, "OTHER_TYPES", ()))
}
_BY_CLASS = {"MiniCPMForCausalLM": "minicpm", "MiniCPM3ForCausalLM": "minicpm3"}
"""For the checkpoints whose configs have no model_type."""


def build_program(config: ModelConfig, classifier: bool = False) -> Program:
    """``classifier`` is for an encoder."""
    family = config.raw("model_type")
    if family is None and isinstance(classes := config.raw("architectures"), list) and classes:
        family = _BY_CLASS.get(str(classes[0]))
    if not isinstance(family, str) or family not in (*FAMILIES, *ENCODER_TYPES):
        raise _unsupported(config, family)
    program: Program = FAMILIES[family].build(config) if family in FAMILIES else build_encoder(config, classifier)
    refuse_unknown_maths(config)
    return program


def _unsupported(config: ModelConfig, family: object) -> CheckpointError:
    if family in ("gpt_pangu", "pangu", "pangualpha"):
        return CheckpointError(f"{config.origin} is of {REFUSED['pangualpha']}")
    fault = "has no model_type" if family is None else f"has model_type {brief(family)}, which is not supported"
    if config.raw("auto_map"):
        fault += ". It comes with its own code, which is never run, whatever trust_remote_code says"
    nearest = _nearest(family[:100].lower()) if isinstance(family, str) else None
    advice = f"The nearest type that runs is {nearest}. " if nearest else ""
    known = ", ".join(sorted([*FAMILIES, *ENCODER_TYPES]))
    return CheckpointError(f"{config.origin} {fault}. {advice}Use a model of one of these types: {known}.")


def _nearest(name: str) -> str | None:
    """Of the types that begin most like it, the most similar. Of two versions that are as near, the later."""

    def nearness(known: str) -> tuple[int, float, str]:
        shared = max(size for size in range(len(known) + 1) if name.startswith(known[:size]))
        return shared, difflib.SequenceMatcher(None, name, known).ratio(), known

    shared, _, best = max(map(nearness, FAMILIES))
    return best if shared >= 3 else next(iter(difflib.get_close_matches(name, FAMILIES, 1, 0.7)), None)
