"""Latent attention."""

import torch

from support.cases.case import Case
from support.checkpoints import edit_json, edit_tensors


def round_latents(model):
    """Each layer expands its latent and its rotated key as they would come back from the cache."""
    for layer in model.model.layers:
        expand = layer.self_attn.expand_kv
        layer.self_attn.expand_kv = lambda *cached, expand=expand: expand(*(it.half().float() for it in cached))


def add_prediction_layer(folder):
    def add(tensors):
        if "model.norm.weight" in tensors:
            tensors["model.layers.2.eh_proj.weight"] = torch.ones(96, 192)

    edit_tensors(folder, add)


def as_kimi(folder):
    edit_json(folder / "config.json", model_type="kimi_k2")


def case(family, settings, *more):
    """No width of a head fills a unit of the cpu backend's tiles, unless the settings say so."""
    heads = {"num_key_value_heads": settings.get("num_attention_heads", 6), "qk_nope_head_dim": 20, "v_head_dim": 14}
    sizes = {"kv_lora_rank": 40, "q_lora_rank": 56, "qk_rope_head_dim": 12}
    return Case(family, heads | sizes | settings, *more, round_cache=round_latents)


def yarn(**settings):
    return {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 128, **settings}


MOE = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "routed_scaling_factor": 1.7}
GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
"""A group has more experts than the two that count towards its merit."""
FACTORS = [1.0, 1.3, 2.0, 3.5, 6.0, 8.0]
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": FACTORS, "long_factor": FACTORS}

CASES = {
    "deepseek_v2": case(
        "deepseek_v2",
        {**MOE, **GROUPS, "topk_method": "group_limited_greedy", "q_lora_rank": None}
        | {"rope_parameters": yarn(mscale=0.707, mscale_all_dim=0.707)},
    ),
    "deepseek_v3": case(
        "deepseek_v3",
        {**MOE, **GROUPS, "attention_bias": True, "rms_norm_eps": 0.05}
        | {"rope_parameters": yarn(mscale=1.3, mscale_all_dim=0.6)},
        add_prediction_layer,
    ),
    "kimi_k2": case(
        "deepseek_v3",
        {**MOE, **GROUPS, "n_group": 1, "topk_group": 1, "kv_lora_rank": 64, "v_head_dim": 32}
        | {"rope_parameters": yarn(mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0, beta_slow=1.0)},
        as_kimi,
        "kimi_k2",
    ),
    "glm4_moe_lite": case(
        "glm4_moe_lite",
        {**MOE, "num_attention_heads": 19, "mlp_layer_types": ["sparse", "dense"], "rope_interleave": False},
        add_prediction_layer,
    ),
    "minicpm3": case(
        "minicpm3",
        {"v_head_dim": None, "scale_emb": 3.0, "dim_model_base": 64, "mlp_bias": True}
        | {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 1024}},
    ),
}
