"""A model that was tuned over bitsandbytes and merged to 16 bits often keeps that quantization_config."""

import os
from collections.abc import Collection
from pathlib import Path

from abreast.checkpoint.model_config import ModelConfig
from abreast.checkpoint.old_files import BIN_INDEX
from abreast.checkpoint.tensors import INDEX, choose_files, read_headers
from abreast.core.errors import CheckpointError
from abreast.core.notices import notice
from abreast.options.kinds import MAPPING
from abreast.system.files import read_json

_QUANTIZED = ".absmax", ".SCB", ".qweight", ".weight_packed"
"""How a tensor's name ends in a layer of 4 bits, in one of 8, and in those of other formats."""


def is_left_over(folder: Path, model: ModelConfig) -> bool:
    """Whether the config names bitsandbytes for 16-bit weights. Those that are or may be quantized are refused."""
    stored = model.get("quantization_config", MAPPING, {})
    if stored.get("quant_method") != "bitsandbytes" and not (stored.get("load_in_4bit") or stored.get("load_in_8bit")):
        return False
    names = _tensor_names(folder)
    if names and not any(name.endswith(_QUANTIZED) for name in names):
        notice("the config names bitsandbytes, but the weights are not quantized, so they load as they are.")
        return True
    merged = " If its weights were merged to 16 bits, pass hf_overrides={'quantization_config': None}."
    raise CheckpointError(
        f"{model.origin} has quant_method='bitsandbytes', which is not supported. Use the model's AWQ, GPTQ or FP8 "
        f"form, or its 16-bit checkpoint with quantization='int8' or 'int4'.{'' if names else merged}"
    )


def _tensor_names(folder: Path) -> Collection[str]:
    """Empty if they cannot be known yet, as before a single file is downloaded."""
    present = os.listdir(folder)
    files = choose_files(folder, present)
    if files and all(name in present for name in files):
        return read_headers(folder)[0]
    for index in (INDEX, BIN_INDEX):
        if isinstance(names := read_json(folder / index, optional=True).get("weight_map"), dict):
            return names
    return ()
