"""The models. One is the published checkpoint, and the others have random weights in published shapes."""

import json
import shutil

import random_checkpoints
from family_shapes import QWEN3_0_6B, QWEN3_30B, QWEN_0_8B

from abreast.options.config import EngineConfig
from abreast.options.names import DEFAULT_MODEL
from abreast.runner.model import open_model
from comparison.cells import DENSE, HYBRID, MIXTURE, SMALL

MIXTURE_LAYERS = 4
"""Of 48, which would not fit."""
_CONFIGS = {DENSE: QWEN3_0_6B, HYBRID: QWEN_0_8B, MIXTURE: QWEN3_30B | {"num_hidden_layers": MIXTURE_LAYERS}}
_SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
"""Qwen's own."""


def model_folder(scratch, name):
    folder, part = scratch / name, scratch / f"{name}.part"
    if not folder.exists():
        shutil.rmtree(part, ignore_errors=True)
        if name == SMALL:
            shutil.copytree(open_model(EngineConfig(DEFAULT_MODEL)).folder, part)
        else:
            random_checkpoints.write(part, _CONFIGS[name] | {"torch_dtype": "bfloat16"})
            (part / "generation_config.json").write_text(json.dumps(_SAMPLING))
        part.rename(folder)
    return folder
