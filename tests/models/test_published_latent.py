"""The settings of published models with latent attention, and the quantized forms that they come in."""

import math

import numpy as np
import pytest

from abreast import AbreastError
from abreast.checkpoint.model_config import ModelConfig
from abreast.checkpoint.quantized.schemes import read_scheme
from abreast.models import build_program
from abreast.program import ops

from support.cases import CASES
from support.quantizers import FORMS, check_quantized

FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
YARN = {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
V2 = {
    "model_type": "deepseek_v2", "attention_bias": False, "first_k_dense_replace": 1, "hidden_size": 5120,
    "intermediate_size": 12288, "kv_lora_rank": 512, "max_position_embeddings": 163840, "moe_intermediate_size": 1536,
    "moe_layer_freq": 1, "n_group": 8, "n_routed_experts": 160, "n_shared_experts": 2, "norm_topk_prob": False,
    "num_attention_heads": 128, "num_experts_per_tok": 6, "num_hidden_layers": 60, "num_key_value_heads": 128,
    "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rope_theta": 10000, "v_head_dim": 128,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}, "routed_scaling_factor": 16.0,
    "scoring_func": "softmax", "topk_group": 3, "topk_method": "group_limited_greedy", "vocab_size": 102400,
}  # fmt: skip
V2_LITE = V2 | {
    "hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1,
    "n_routed_experts": 64, "num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 27,
    "q_lora_rank": None, "routed_scaling_factor": 1.0, "topk_method": "greedy",
}  # fmt: skip
V3 = V2 | {
    "model_type": "deepseek_v3", "first_k_dense_replace": 3, "hidden_size": 7168, "intermediate_size": 18432,
    "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "norm_topk_prob": True,
    "num_experts_per_tok": 8, "num_hidden_layers": 61, "num_nextn_predict_layers": 1, "quantization_config": FP8,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "routed_scaling_factor": 2.5, "ep_size": 1,
    "scoring_func": "sigmoid", "topk_group": 4, "topk_method": "noaux_tc", "vocab_size": 129280,
}  # fmt: skip
KIMI = V3 | {
    "model_type": "kimi_k2", "first_k_dense_replace": 1, "max_position_embeddings": 131072, "n_group": 1,
    "topk_group": 1, "n_routed_experts": 384, "num_attention_heads": 64, "num_key_value_heads": 64,
    "num_nextn_predict_layers": 0, "rope_theta": 50000.0, "routed_scaling_factor": 2.827, "vocab_size": 163840,
    "rope_scaling": V3["rope_scaling"] | {"beta_fast": 1.0, "beta_slow": 1.0, "factor": 32.0},
}  # fmt: skip
GLM_FLASH = {
    "model_type": "glm4_moe_lite", "hidden_size": 2048, "intermediate_size": 10240, "max_position_embeddings": 202752,
    "moe_intermediate_size": 1536, "topk_method": "noaux_tc", "norm_topk_prob": True, "num_attention_heads": 20,
    "n_group": 1, "topk_group": 1, "n_routed_experts": 64, "n_shared_experts": 1, "routed_scaling_factor": 1.8,
    "num_experts_per_tok": 4, "first_k_dense_replace": 1, "num_hidden_layers": 47, "num_key_value_heads": 20,
    "num_nextn_predict_layers": 1, "partial_rotary_factor": 1.0, "rope_scaling": None, "rope_theta": 1000000,
    "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
    "vocab_size": 154880,
}  # fmt: skip
FACTORS = np.linspace(1.06, 16.94, 16).tolist()
MINICPM3 = {
    "model_type": "minicpm3", "hidden_size": 2560, "num_hidden_layers": 62, "intermediate_size": 6400,
    "max_position_embeddings": 32768, "num_attention_heads": 40, "num_key_value_heads": 40, "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32, "q_lora_rank": 768, "kv_lora_rank": 256, "vocab_size": 73448, "scale_emb": 12,
    "dim_model_base": 256, "scale_depth": 1.4,
    "rope_scaling": {
        "type": "longrope", "long_factor": FACTORS, "short_factor": FACTORS, "original_max_position_embeddings": 32768,
    },
}  # fmt: skip


def configured(values, **overrides):
    return ModelConfig.flattened(values, "config.json", overrides)


@pytest.mark.parametrize(
    ("values", "billions", "cached", "scale", "unused"),
    [
        (V2_LITE, 15.7, 576, (1 + 0.0707 * math.log(40)) ** 2 / 192**0.5, ()),
        (V2, 235.7, 576, (1 + 0.0707 * math.log(40)) ** 2 / 192**0.5, ()),
        (V3, 671.0, 576, (1 + 0.1 * math.log(40)) ** 2 / 192**0.5, ("model.layers.61.*",)),
        (KIMI, 1026.4, 576, (1 + 0.1 * math.log(32)) ** 2 / 192**0.5, ()),
        (GLM_FLASH, 29.9, 576, 1 / 16, ("model.layers.47.*",)),
        (MINICPM3, 4.1, 288, 96**-0.5, ()),
    ],
    ids=["DeepSeek-V2-Lite", "DeepSeek-V2", "DeepSeek-V3", "Kimi-K2", "GLM-4.7-Flash", "MiniCPM3-4B"],
)
def test_they_have_their_known_sizes(tmp_path, values, billions, cached, scale, unused):
    program = build_program(configured(values))
    ties = dict(program.names.ties)
    sizes = {ties.get(it.name, it.name): math.prod(it.shape) for it in program.weights()}
    assert round(sum(sizes.values()) / 1e9, 1) == billions and program.names.unused == unused
    assert [it.parts * it.heads * it.head_dim for it in program.caches] == [cached] * values["num_hidden_layers"]
    assert program.context == values["max_position_embeddings"]
    assert next(op.scale for op in program.body if isinstance(op, ops.AttendLatent)) == pytest.approx(scale)
    assert {op.rotation.gain for op in program.body if isinstance(op, ops.Rope)} == {1}
    assert (read_scheme(tmp_path, configured(values)) is not None) == ("quantization_config" in values)


@pytest.mark.parametrize(("key", "value"), [("moe_layer_freq", 2), ("mlp_bias", True), ("qk_nope_head_dim", 0)])
def test_what_would_change_the_maths_is_refused_by_name(key, value):
    with pytest.raises(AbreastError, match=key):
        build_program(configured(V2_LITE, **{key: value}))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_quantized_attention_matches_the_dequantized_model_on_any_ranks(tmp_path, form):
    """The keys' half of ``kv_b_proj`` is read transposed, across its groups."""
    sizes = {"kv_lora_rank": 48, "q_lora_rank": 32, "qk_rope_head_dim": 8, "v_head_dim": 24, "first_k_dense_replace": 2}
    check_quantized(tmp_path, form, CASES["deepseek_v3"], lambda name: "self_attn" in name, **sizes)
