"""The settings of published mixtures of experts and of Gemma 4, as their config.json spells them."""

import pytest

from abreast import AbreastError
from abreast.checkpoint.model_config import ModelConfig
from abreast.models import build_program
from abreast.program import ops


def gemma(model_type, layers, period, **text):
    full = {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"}
    common = {
        "model_type": f"{model_type}_text", "num_hidden_layers": layers, "head_dim": 256, "global_head_dim": 512,
        "layer_types": ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(layers)],
        "rope_parameters": {"full_attention": full, "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"}},
        "final_logit_softcapping": 30.0, "hidden_activation": "gelu_pytorch_tanh", "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144, "attention_bias": False, "tie_word_embeddings": True,
        "enable_moe_block": False, "num_experts": None, "top_k_experts": None, "moe_intermediate_size": None,
    }  # fmt: skip
    return {"model_type": model_type, "text_config": common | text}


LARGE = {
    "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "num_attention_heads": 16,
    "num_key_value_heads": 8, "max_position_embeddings": 262144, "sliding_window": 1024,
    "use_bidirectional_attention": "vision", "use_double_wide_mlp": False,
}  # fmt: skip
E2B = gemma(
    "gemma4", 35, 5, hidden_size=1536, intermediate_size=6144, num_attention_heads=8, num_key_value_heads=1,
    num_global_key_value_heads=None, attention_k_eq_v=False, num_kv_shared_layers=20, use_double_wide_mlp=True,
    hidden_size_per_layer_input=256, sliding_window=512, max_position_embeddings=131072,
    use_bidirectional_attention=None,
)  # fmt: skip
GEMMA_12B = gemma(
    "gemma4_unified", 48, 6, **LARGE, hidden_size=3840, intermediate_size=15360, num_global_key_value_heads=1
)
GEMMA_26B = gemma(
    "gemma4", 30, 6, **LARGE, hidden_size=2816, intermediate_size=2112, num_global_key_value_heads=2,
    enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
)  # fmt: skip
QWEN = {
    "model_type": "qwen2_moe", "decoder_sparse_step": 1, "hidden_act": "silu", "hidden_size": 2048,
    "intermediate_size": 5632, "max_position_embeddings": 32768, "max_window_layers": 21, "moe_intermediate_size": 1408,
    "norm_topk_prob": False, "num_attention_heads": 16, "num_experts": 60, "num_experts_per_tok": 4,
    "num_hidden_layers": 24, "num_key_value_heads": 16, "rope_theta": 1e6, "shared_expert_intermediate_size": 5632,
    "sliding_window": 32768, "use_sliding_window": False, "vocab_size": 151936,
}  # fmt: skip
GLM_AIR = {
    "model_type": "glm4_moe", "attention_bias": True, "first_k_dense_replace": 1, "head_dim": 128, "hidden_size": 4096,
    "intermediate_size": 10944, "max_position_embeddings": 131072, "moe_intermediate_size": 1408, "n_group": 1,
    "n_routed_experts": 128, "n_shared_experts": 1, "norm_topk_prob": True, "num_attention_heads": 96,
    "num_experts_per_tok": 8, "num_hidden_layers": 46, "num_key_value_heads": 8, "num_nextn_predict_layers": 1,
    "partial_rotary_factor": 0.5, "rope_scaling": None, "rope_theta": 1000000, "routed_scaling_factor": 1.0,
    "topk_group": 1, "use_qk_norm": False, "vocab_size": 151552,
}  # fmt: skip
MINIMAX = {
    "model_type": "minimax_m2", "attn_type_list": [1] * 62, "head_dim": 128, "hidden_size": 3072,
    "intermediate_size": 1536, "max_position_embeddings": 204800, "mtp_transformer_layers": 1,
    "num_attention_heads": 48, "num_experts_per_tok": 8, "num_hidden_layers": 62, "num_key_value_heads": 8,
    "num_local_experts": 256, "num_mtp_modules": 3, "qk_norm_type": "per_layer", "rope_theta": 5000000,
    "rotary_dim": 64, "scoring_func": "sigmoid", "shared_intermediate_size": 0, "use_mtp": True, "use_qk_norm": True,
    "use_routing_bias": True, "vocab_size": 200064,
}  # fmt: skip


def built(values, **overrides):
    return build_program(ModelConfig.flattened(values, "config.json", overrides))


@pytest.mark.parametrize(
    ("values", "billions", "rotated", "caches"),
    [
        (E2B, 2.3, {256, 512}, 15),
        (GEMMA_12B, 11.9, {256, 512}, 48),
        (GEMMA_26B, 25.2, {256, 512}, 30),
        (QWEN, 14.3, {128}, 24),
        (GLM_AIR, 106.9, {64}, 46),
        (MINIMAX, 228.7, {64}, 62),
    ],
    ids=["gemma-4-E2B", "gemma-4-12B", "gemma-4-26B-A4B", "Qwen1.5-MoE-A2.7B", "GLM-4.5-Air", "MiniMax-M2"],
)
def test_they_have_their_known_sizes(values, billions, rotated, caches):
    """Of the language model, without the table that E2B reads on demand."""
    program = built(values)
    ties = dict(program.names.ties)
    sizes = {ties.get(it.name, it.name): len(it.rows) * it.columns for it in program.weights()}
    assert round(sum(sizes.values()) / 1e9, 1) == billions and len(program.caches) == caches
    assert {op.rotation.width for op in program.body if isinstance(op, ops.Rope)} == rotated


@pytest.mark.parametrize(
    ("values", "key", "value"),
    [
        (E2B, "use_bidirectional_attention", "all"),
        (E2B, "num_kv_shared_layers", 35),
        (E2B, "vocab_size_per_layer_input", 1000),
        (E2B, "per_layer_config", {"00": {"sliding_window": 7}}),
        (GLM_AIR, "scoring_func", "softmax"),
        (GLM_AIR, "n_group", 32),
        (GLM_AIR, "n_group", 3),
        (GLM_AIR, "topk_group", 2),
        (MINIMAX, "attn_type_list", [1, 0]),
        (MINIMAX, "qk_norm_type", "per_head"),
        (MINIMAX, "shared_intermediate_size", 512),
    ],
)
def test_what_cannot_run_is_refused_by_name(values, key, value):
    with pytest.raises(AbreastError, match=key):
        built(values, **{key: value})
