"""Families with a recurrent state. Heads and widths are no multiples of 16, and groups of heads straddle ranks."""

import torch

from support.cases.case import Case
from support.cases.experts import stack_experts
from support.checkpoints import edit_json, edit_tensors

LINEAR, FULL = "linear_attention", "full_attention"


def long_memories(model):
    """Heads remember from one token to a hundred. With faster decay, the chunks of transformers lose digits."""
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "time_decay")):
            parameter.copy_(torch.linspace(-5, 0, len(parameter)))
        elif name.endswith(("conv1d.weight", "conv.conv.weight")):
            parameter *= 2.5
        elif "time_mix" in name:
            parameter += 0.5


def with_tower(text):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
    return {"text_config": text, "vision_config": {**vision, "patch_size": 2, "num_position_embeddings": 4}}


def with_mtp(folder):
    """Published checkpoints have a layer that predicts a further token."""
    stack_experts(folder)
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(96, 192)}))


def as_pattern(folder):
    pattern = {"hybrid_override_pattern": "M*E-M", "num_hidden_layers": 5}
    edit_json(folder / "config.json", drop=("layers_block_type",), **pattern)


ROPE = {"rope_type": "default", "rope_theta": 1e5, "partial_rotary_factor": 0.25}
QWEN = {"head_dim": 32, "num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "adjust": long_memories}
QWEN |= {"rms_norm_eps": 1e-3}  # a head whose result is nearly 0 would have its rounding errors normed up
QWEN |= {"linear_num_key_heads": 2, "linear_key_head_dim": 21, "linear_num_value_heads": 4, "linear_value_head_dim": 40}
QWEN3_5 = {**QWEN, "rope_parameters": {**ROPE, "mrope_section": [2, 1, 1], "mrope_interleaved": True}}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
EXPERTS |= {"shared_expert_intermediate_size": 56}
GRANITE = {"mamba_n_heads": 8, "mamba_d_state": 20, "mamba_proj_bias": True, "shared_intermediate_size": 56}
GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 1.5}
GRANITE |= {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "adjust": long_memories}
NEMOTRON = {"layers_block_type": [LINEAR, FULL, "moe", "mlp", LINEAR], "head_dim": 24, "adjust": long_memories}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 20, "n_groups": 2, "ssm_state_size": 32, "conv_kernel": 3}
NEMOTRON |= {"n_routed_experts": 8, "moe_intermediate_size": 40, "moe_shared_expert_intermediate_size": 56}
NEMOTRON |= {"moe_latent_size": 48, "routed_scaling_factor": 1.5, "mlp_bias": True, "time_step_limit": (0.05, 1.5)}
LFM = {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 24}

CASES = {
    "qwen3_5": Case("qwen3_5", {**QWEN3_5, "nest": with_tower}),
    "qwen3_5_text": Case("qwen3_5_text", {**QWEN3_5, "linear_num_key_heads": 4, "tie_word_embeddings": True}),
    "qwen3_5_moe": Case("qwen3_5_moe", {**QWEN3_5, **EXPERTS, "nest": with_tower}, with_mtp),
    "qwen3_5_moe_text": Case("qwen3_5_moe_text", {**QWEN3_5, **EXPERTS, "attention_bias": True}),
    "qwen3_next": Case("qwen3_next", {**QWEN, **EXPERTS, "rope_parameters": ROPE, "mlp_only_layers": [1]}),
    "lfm2": Case("lfm2", {**LFM, "adjust": long_memories}),
    "granitemoehybrid": Case("granitemoehybrid", {**GRANITE, "num_local_experts": 5, "intermediate_size": 40}),
    "granitemoehybrid dense with RoPE": Case(
        "granitemoehybrid", {**GRANITE, "num_local_experts": 0, "position_embedding_type": "rope"}
    ),
    "nemotron_h": Case("nemotron_h", NEMOTRON, as_pattern),
    "rwkv": Case("rwkv", {"num_hidden_layers": 3, "rescale_every": 2, "adjust": long_memories}),
}
