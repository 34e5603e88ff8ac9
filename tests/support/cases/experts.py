"""Mixtures of experts, and Gemma 4."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from support.cases.case import Case
from support.checkpoints import EOS, edit_json, edit_tensors, shards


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


def soften_scores(model):
    """Gemma 4 does not scale them, so with gains near 1 they would be far sharper than a trained model's."""
    for name, gain in model.named_parameters():
        if name.endswith("q_norm.weight"):
            gain *= 0.3


def with_towers(vision, audio=None):
    return lambda text: {"text_config": text, "vision_config": vision, "audio_config": audio, "eos_token_id": EOS}


def as_gemma4_was_published(folder):
    """With one key for the global layers' heads, and with keys and values for layers that do not use them."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    edit_json(folder / "config.json", text_config=text | {"global_head_dim": 40, "num_global_key_value_heads": None})

    def add_unused(tensors):
        for name in [name for name in tensors if re.search(r"language_model.*\.[23]\.self_attn\.q_", name)]:
            tensors[name.replace(".q_", ".k_")] = tensors[name].clone()

    edit_tensors(folder, add_unused)


def as_minimax_was_published(folder):
    rope = {"rotary_dim": 10, "rope_theta": 5e6, "attn_type_list": [1, 1], "qk_norm_type": "per_layer"}
    edit_json(folder / "config.json", drop=("rope_parameters", "partial_rotary_factor"), **rope)


GEMMA = {"head_dim": 24, "global_head_dim": 40, "sliding_window": 40, "adjust": soften_scores}
GEMMA_SMALL = {**GEMMA, "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 5.0}
GEMMA_SMALL |= {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": 320}
GEMMA_LARGE = {**GEMMA, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 40}
GEMMA_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 8}
GEMMA_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
UNIFIED_VISION = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8, "patch_size": 2}
GLM = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
GLM |= {"num_experts_per_tok": 3, "moe_intermediate_size": 40, "head_dim": 24}
QWEN2_WINDOW = {"use_sliding_window": True, "sliding_window": 40}
MINIMAX = {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 40, "head_dim": 24, "rotary_dim": 10}
MOE = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "head_dim": 24}

CASES = {
    "mixtral": Case("mixtral", {"num_local_experts": 5, "sliding_window": 33, "intermediate_size": 72}),
    "qwen3_moe": Case("qwen3_moe", {**MOE, "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 40}),
    "qwen3_moe partly dense and stacked": Case(
        "qwen3_moe",
        {**MOE, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        stack_experts,
    ),
    "qwen2_moe": Case("qwen2_moe", {**MOE, **QWEN2_WINDOW, "num_experts": 7, "shared_expert_intermediate_size": 72}),
    "glm4_moe": Case("glm4_moe", {**GLM, "attention_bias": True, "use_qk_norm": True}),
    "minimax_m2": Case("minimax_m2", MINIMAX, as_minimax_was_published),
    "gemma4": Case("gemma4", {**GEMMA_SMALL, "nest": with_towers(GEMMA_VISION)}, as_gemma4_was_published),
    "gemma4_text": Case("gemma4_text", {**GEMMA_LARGE, **GEMMA_MOE, "hidden_size_per_layer_input": 0}, other_ops=True),
    "gemma4_unified": Case("gemma4_unified", {**GEMMA_LARGE, "nest": with_towers(UNIFIED_VISION, {})}),
    "gemma4_unified_text": Case("gemma4_unified_text", {**GEMMA, "attention_bias": True}),
}
