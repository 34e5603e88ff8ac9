"""Families with attention in each layer and no experts, and the RoPE scalings."""

import torch

from support.cases.case import Case
from support.checkpoints import EOS, VISION

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA = {"num_hidden_layers": 3, "head_dim": 24, "sliding_window": 40, "query_pre_attn_scalar": 30}
GEMMA3_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 5e4, "rope_local_base_freq": 500.0}


def scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


def with_vision(text):
    return {"text_config": text, "vision_config": VISION, "mm_tokens_per_image": 4, "eos_token_id": EOS}


CASES = {
    "llama": Case("llama", {}),
    "llama f16 tied": Case("llama", {"dtype": torch.float16, "tie_word_embeddings": True}),
    "llama f32 biases": Case("llama", {"dtype": torch.float32, "attention_bias": True, "mlp_bias": True}),
    "llama odd sizes": Case(
        "llama", {"intermediate_size": 37, "head_dim": 10, "vocab_size": 263, "hidden_act": "gelu"}
    ),
    "llama one kv head each": Case("llama", {"num_key_value_heads": 6}),
    "linear": Case("llama", scaled("linear", factor=3.0)),
    "llama3": Case("llama", scaled("llama3", **LLAMA3)),
    "yarn": Case("llama", scaled("yarn", **YARN)),
    "yarn tuned": Case(
        "qwen2", scaled("yarn", **YARN, beta_fast=8.0, beta_slow=2.0, attention_factor=1.3, truncate=False)
    ),
    "yarn mscale": Case("llama", scaled("yarn", **YARN, mscale=1.5, mscale_all_dim=0.5)),
    "qwen2": Case("qwen2", {}),
    "qwen2 window": Case("qwen2", WINDOW),
    "qwen3": Case("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "qwen3 window bias": Case("qwen3", {"head_dim": 32, "attention_bias": True, **WINDOW}),
    "mistral": Case("mistral", {"sliding_window": 40, "head_dim": 24}),
    "mistral no window": Case("mistral", {"sliding_window": None}),
    "mistral mixed layers": Case("ministral", {"sliding_window": 40, "head_dim": 16, "layer_types": [FULL, SLIDING]}),
    "gemma2": Case("gemma2", {**GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma2 without caps": Case("gemma2", {**GEMMA, "attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma3_text": Case("gemma3_text", {**GEMMA, "sliding_window_pattern": 2, "final_logit_softcapping": 5.0}),
    "gemma3": Case("gemma3", {**GEMMA, **GEMMA3_ROPE, "nest": with_vision, "layer_types": [SLIDING, SLIDING, FULL]}),
    "gpt_neox": Case("gpt_neox", {"dtype": torch.float16}),
    "gpt_neox serial tied": Case(
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.5, "tie_word_embeddings": True},
    ),
    "gpt2": Case("gpt2", {"dtype": torch.float32}),
    "gpt2 bf16 variant": Case(
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "relu"},
    ),
}
