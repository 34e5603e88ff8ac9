"""Mixtures of experts, and Gemma 4."""

import re

import torch
from safetensors.torch import load_file, save_file

from support.cases.case import Case
from support.checkpoints import shards


def stack_experts(folder):
    """Into one file, in which each layer's experts are two tensors."""
    tensors = {name: it.clone() for path in shards(folder) for name, it in load_file(path).items()}
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    for block in {found[1] for name in tensors if (found := re.match(r"(.*\.experts)\.0\.", name))}:
        count = sum(name.startswith(f"{block}.") for name in tensors) // 3
        for stack, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            own = ([tensors.pop(f"{block}.{expert}.{part}_proj.weight") for part in parts] for expert in range(count))
            tensors[f"{block}.{stack}"] = torch.stack([torch.cat(each) for each in own])
    save_file(tensors, folder / "model.safetensors")


MOE = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "head_dim": 24}

CASES = {
    "mixtral": Case("mixtral", {"num_local_experts": 5, "sliding_window": 33, "intermediate_size": 72}),
    "qwen3_moe": Case("qwen3_moe", {**MOE, "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 40}),
    "qwen3_moe partly dense and stacked": Case(
        "qwen3_moe",
        {**MOE, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        stack_experts,
    ),
}
