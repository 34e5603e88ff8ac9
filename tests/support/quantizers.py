"""Tiny checkpoints of any family in FP8, AWQ and GPTQ, held to the dequantized model in transformers."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import torch

from support.checkpoints import IDS, TOKENS, edit_json, edit_tensors, logprobs, oracle_logprobs, write_checkpoint

GROUP = 16


def as_fp8(weight):
    """In blocks, which may end within a head, or past the last row."""
    grid = [-(-size // GROUP) for size in weight.shape]
    scales = (1 + torch.rand(grid)) * weight.abs().max() / 448
    each = scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


def in_groups(weight, index):
    """By inputs: codes, zeros, scales, and the weight that they stand for. ``index`` is each input's group."""
    shape = -(-weight.shape[1] // GROUP), len(weight)
    scales, zeros = ((1 + torch.rand(shape)) * weight.std() / 3).half(), torch.randint(6, 10, shape)
    codes = (weight.T / scales[index] + zeros[index]).round().clamp(0, 15).long()
    return codes, zeros, scales, ((codes - zeros[index]) * scales[index].float()).T.contiguous()


def words(codes, order=range(8)):
    return (codes.unflatten(1, (-1, 8))[..., order] << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def as_awq(weight):
    codes, zeros, scales, rounded = in_groups(weight, torch.arange(weight.shape[1]) // GROUP)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes, order), "qzeros": words(zeros, order), "scales": scales}, rounded


def as_gptq(weight):
    index = torch.randperm(weight.shape[1]) // GROUP
    codes, zeros, scales, rounded = in_groups(weight, index)
    packed = words(codes.T).T.contiguous()
    return {"qweight": packed, "qzeros": words(zeros - 1), "scales": scales, "g_idx": index.int()}, rounded


FORMS = {
    "fp8": (as_fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}),
    "awq": (as_awq, {"quant_method": "awq", "group_size": GROUP}),
    "gptq": (as_gptq, {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True}),
}


def as_linear_layers(tensors):
    """What quantizers first make of gpt-oss's experts, which are stacked, transposed and interleaved."""
    for name in [name for name in tensors if ".experts." in name]:
        (prefix, _, part), stack = name.rpartition("."), tensors.pop(name)
        layers = {"down": stack} if part.startswith("down") else {"gate": stack[..., ::2], "up": stack[..., 1::2]}
        kind = "bias" if part.endswith("bias") else "weight"
        for layer, experts in layers.items():
            tensors |= {f"{prefix}.{n}.{layer}_proj.{kind}": it.t().contiguous() for n, it in enumerate(experts)}


def quantized_twins(folder, place, form):
    """Two copies of a checkpoint: with the linear layers of its blocks in this form, and with those dequantized."""
    (quantize, scheme), stored = FORMS[form], {}
    small, wide = (Path(shutil.copytree(folder, place / name)) for name in (form, f"{form}-dequantized"))

    def round_layers(tensors):
        for name, weight in tensors.items():
            linear = re.search(r"\.\d+\..*\.weight$", name) and not re.search(r"norm|router|\.gate\.", name)
            if linear and weight.ndim == 2 and not any(size % 8 for size in weight.shape):
                stored[name], tensors[name] = quantize(weight.float())

    def replace_layers(tensors):
        for name in stored.keys() & tensors.keys():
            del tensors[name]
            tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in stored[name].items()}

    torch.manual_seed(0)
    if json.loads((folder / "config.json").read_text())["model_type"] == "gpt_oss":
        for twin in (small, wide):
            edit_tensors(twin, as_linear_layers)
            edit_json(twin / "config.json", quantization_config=scheme)
    edit_tensors(wide, round_layers)
    edit_tensors(small, replace_layers)
    edit_json(small / "config.json", quantization_config=scheme)
    assert stored
    return small, wide


def check_quantized(folder, form, case, chosen, **sizes):
    """On both backends and on two ranks. ``chosen`` says from its name whether a linear layer is quantized."""
    (quantize, scheme), stored, settings = FORMS[form], {}, case.settings | sizes
    adjust = settings.pop("adjust", lambda model: None)

    def round_layers(model):
        adjust(model)
        for name, layer in model.named_modules():
            if chosen(name) and isinstance(layer, torch.nn.Linear):
                stored[name.partition("layers.")[2]], layer.weight.data = quantize(layer.weight.data)

    def replace_layers(tensors):
        for module in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
            if parts := stored.pop(module.partition("layers.")[2], None):
                del tensors[f"{module}.weight"]
                tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}

    write_checkpoint(folder, case.family, torch.float32, adjust=round_layers, **settings)
    expected, count = oracle_logprobs(folder, IDS)[:-1, :TOKENS], len(stored)
    edit_tensors(folder, replace_layers)
    edit_json(folder / "config.json", quantization_config=scheme)
    assert count and not stored
    own = logprobs(folder)
    assert np.abs(logprobs(folder, backend="torch") - expected).max() < 3e-4 and np.abs(own - expected).max() < 2e-2
    assert np.array_equal(logprobs(folder, tensor_parallel_size=2, max_num_batched_tokens=23), own)
