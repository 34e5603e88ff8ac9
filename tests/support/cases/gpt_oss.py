"""gpt-oss."""

import shutil

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support.cases.case import Case
from support.checkpoints import edit_json, edit_tensors

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128, "truncate": False}
SETTINGS = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 64, "head_dim": 24}
SETTINGS |= {"sliding_window": 37, "swiglu_limit": 2.5, "rope_parameters": {**YARN, "rope_theta": 150000.0}}
"""The limit is low enough for both clamps to act."""

CASES = {"gpt_oss": Case("gpt_oss", SETTINGS)}


def write_mxfp4(folder, widened):
    """A checkpoint in the published layout, and in ``widened`` the same model as transformers dequantizes it."""
    CASES["gpt_oss"].write(widened)
    shutil.copytree(widened, folder)
    made = {}

    def quantized(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            made[name] = convert_moe_packed_tensors(blocks, scales)

    edit_tensors(folder, quantized)
    edit_tensors(widened, lambda tensors: tensors.update({name: made[name] for name in tensors.keys() & made.keys()}))
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder
