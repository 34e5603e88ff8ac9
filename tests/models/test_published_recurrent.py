"""The settings of published hybrid and recurrent models, as their config.json spells them."""

import math

import pytest

from abreast import AbreastError
from abreast.checkpoint.model_config import ModelConfig
from abreast.models import build_program
from abreast.program import ops
from abreast.program.ops.recurrent import Scan, SelectiveScan
from abreast.program.shard import most_ranks, shard

from support.cases import CASES
from support.quantizers import FORMS, check_quantized

DELTA = {
    "full_attention_interval": 4, "head_dim": 256, "hidden_act": "silu", "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_value_head_dim": 128,
    "max_position_embeddings": 262144, "num_attention_heads": 16, "rms_norm_eps": 1e-6,
}  # fmt: skip
MROPE = {
    "mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 10000000,
    "partial_rotary_factor": 0.25,
}  # fmt: skip
EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_key_value_heads": 2}


def qwen(model_type, layers, tied, **text):
    common = {
        "model_type": f"{model_type}_text", "num_hidden_layers": layers, "attn_output_gate": True, "vocab_size": 248320,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4), "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "rope_parameters": MROPE,
    }  # fmt: skip
    return {"model_type": model_type, "tie_word_embeddings": tied, "text_config": DELTA | common | text}


QWEN_4B = qwen("qwen3_5", 32, True, hidden_size=2560, intermediate_size=9216, num_key_value_heads=4, mlp_only_layers=[])
QWEN_27B = qwen(
    "qwen3_5", 64, False, hidden_size=5120, intermediate_size=17408, num_attention_heads=24, num_key_value_heads=4,
    linear_num_value_heads=48, output_gate_type="swish", partial_rotary_factor=0.25,
)  # fmt: skip
QWEN_35B = qwen("qwen3_5_moe", 40, False, **EXPERTS, hidden_size=2048, num_experts=256, num_experts_per_tok=8)
QWEN_NEXT = {
    **DELTA, **EXPERTS, "model_type": "qwen3_next", "decoder_sparse_step": 1, "hidden_size": 2048,
    "intermediate_size": 5120, "mlp_only_layers": [], "norm_topk_prob": True, "num_experts": 512,
    "num_experts_per_tok": 10, "num_hidden_layers": 48, "partial_rotary_factor": 0.25, "rope_scaling": None,
    "rope_theta": 10000000, "use_sliding_window": False, "vocab_size": 151936,
}  # fmt: skip
LFM = {
    "model_type": "lfm2", "block_auto_adjust_ff_dim": True, "block_dim": 2048, "block_ff_dim": 12288,
    "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256, "block_use_swiglu": True, "conv_L_cache": 3,
    "conv_bias": False, "conv_dim": 2048, "full_attn_idxs": [2, 5, 8, 10, 12, 14], "hidden_size": 2048,
    "norm_eps": 1e-5, "num_attention_heads": 32, "num_hidden_layers": 16, "num_key_value_heads": 8,
    "rope_theta": 1e6, "vocab_size": 65536,
}  # fmt: skip
GRANITE = {
    "model_type": "granitemoehybrid", "attention_multiplier": 0.0078125, "embedding_multiplier": 12,
    "hidden_size": 1536, "intermediate_size": 512, "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    "logits_scaling": 6, "mamba_chunk_size": 256, "mamba_conv_bias": True, "mamba_d_conv": 4, "mamba_d_head": 64,
    "mamba_d_state": 128, "mamba_expand": 2, "mamba_n_groups": 1, "mamba_n_heads": 48, "mamba_proj_bias": False,
    "normalization_function": "rmsnorm", "num_attention_heads": 12, "num_experts_per_tok": 6, "num_hidden_layers": 40,
    "num_key_value_heads": 4, "num_local_experts": 64, "position_embedding_type": "nope", "residual_multiplier": 0.22,
    "rope_scaling": None, "rope_theta": 10000, "shared_intermediate_size": 1024, "tie_word_embeddings": True,
    "vocab_size": 100352,
}  # fmt: skip
MAMBA = {
    "model_type": "nemotron_h", "conv_kernel": 4, "hidden_size": 4096, "layer_norm_epsilon": 1e-5, "mamba_head_dim": 64,
    "mamba_hidden_act": "silu", "mamba_num_heads": 128, "mlp_hidden_act": "relu2", "n_groups": 8,
    "num_attention_heads": 32, "sliding_window": None, "ssm_state_size": 128, "use_conv_bias": True,
    "vocab_size": 131072,
}  # fmt: skip
NEMOTRON_8B = {
    **MAMBA, "attention_head_dim": 128, "intermediate_size": 21504, "num_hidden_layers": 52, "num_key_value_heads": 8,
    "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-", "time_step_limit": [0, math.inf],
}  # fmt: skip
NEMOTRON_SUPER = {
    **MAMBA, "head_dim": 128, "num_key_value_heads": 2, "n_routed_experts": 512, "num_experts_per_tok": 22,
    "moe_intermediate_size": 2688, "moe_latent_size": 1024, "moe_shared_expert_intermediate_size": 5376, "n_group": 1,
    "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 5.0, "num_nextn_predict_layers": 1,
    "hybrid_override_pattern": "MEMEMEM*E" + "MEMEMEM*E" * 2 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME",
    "num_hidden_layers": 88, "mtp_hybrid_override_pattern": "*E", "partial_rotary_factor": 1.0, "rope_theta": 10000,
}  # fmt: skip
RWKV = {
    "model_type": "rwkv", "attention_hidden_size": 4096, "context_length": 1024, "hidden_size": 4096,
    "intermediate_size": 16384, "num_hidden_layers": 32, "rescale_every": 6, "vocab_size": 50277,
}  # fmt: skip


def built(values, **overrides):
    return build_program(ModelConfig.flattened(values, "config.json", overrides))


@pytest.mark.parametrize(
    ("values", "billions", "rotated", "caches", "state_mib"),
    [
        pytest.param(QWEN_4B, 4.2, {64}, 8, 50, id="Qwen3.5-4B"),
        pytest.param(QWEN_27B, 26.9, {64}, 16, 150, id="Qwen3.8-27B"),
        pytest.param(QWEN_35B, 34.7, {64}, 10, 63, id="Qwen3.5-35B-A3B"),
        pytest.param(QWEN_NEXT, 79.7, {64}, 12, 75, id="Qwen3-Next-80B-A3B"),
        pytest.param(LFM, 1.2, {64}, 6, 0, id="LFM2-1.2B"),
        pytest.param(GRANITE, 6.9, set(), 4, 55, id="granite-4.0-h-tiny"),
        pytest.param(NEMOTRON_8B, 8.1, set(), 4, 99, id="Nemotron-H-8B"),
        pytest.param(NEMOTRON_SUPER, 120.7, set(), 8, 165, id="Nemotron-3-Super-120B-A12B"),
        pytest.param(RWKV, 7.4, set(), 0, 2, id="RWKV-4-7B"),
    ],
)
def test_they_have_their_known_sizes(values, billions, rotated, caches, state_mib):
    program = built(values)
    ties = dict(program.names.ties)
    sizes = {ties.get(it.name, it.name): math.prod(it.shape) for it in program.weights()}
    assert round(sum(sizes.values()) / 1e9, 1) == billions and len(program.caches) == caches
    assert {op.rotation.width for op in program.body if isinstance(op, ops.Rope)} == rotated
    assert round(program.state_bytes / 2**20) == state_mib


def test_qwen_takes_the_yarn_of_its_model_card():
    yarn = MROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
    assert built(QWEN_4B, text_config={"rope_parameters": yarn}).context == 2**20


@pytest.mark.parametrize("most", [math.inf, None, {"__float__": "Infinity"}])
def test_each_spelling_of_an_unlimited_step(most):
    program = built(NEMOTRON_8B, time_step_limit=[0.001, most], num_hidden_layers=1)
    (scan,) = (op for op in program.body if isinstance(op, SelectiveScan))
    assert (scan.least_step, scan.most_step) == (0.001, math.inf)


@pytest.mark.parametrize(("values", "most", "gathers"), [(QWEN_27B, 24, 4), (NEMOTRON_8B, 32, 2), (LFM, 32, 4)])
def test_a_recurrent_layer_needs_no_more_gathers_than_attention(values, most, gathers):
    assert most_ranks(built(values)) == most
    program = built(values, num_hidden_layers=1)
    own = shard(program, 1, 4)
    assert sum(isinstance(op, ops.Gather) and not op.by for op in own.body) == gathers
    assert 4 * own.state_bytes == program.state_bytes


def test_ranks_hold_each_head_once_whatever_their_number():
    program = built(QWEN_27B, num_hidden_layers=1)
    scans = [op for rank in range(7) for op in shard(program, rank, 7).body if isinstance(op, Scan)]
    assert [head for op in scans for head in op.log_rate.rows] == list(range(48))
    assert all(op.skip == op.log_rate.rows.start % 3 for op in scans)


@pytest.mark.parametrize(
    ("values", "key", "value"),
    [
        (QWEN_4B, "attn_output_gate", False),
        (QWEN_4B, "output_gate_type", "sigmoid"),
        (QWEN_4B, "linear_num_value_heads", 40),
        (QWEN_4B, "linear_conv_kernel_dim", 1),
        (QWEN_4B, "layer_types", ["linear_attention"]),
        (QWEN_4B, "layer_types", ["sliding_attention"] * 32),
        (QWEN_35B, "norm_topk_prob", False),
        (LFM, "block_use_swiglu", False),
        (GRANITE, "position_embedding_type", "alibi"),
        (GRANITE, "mamba_d_head", 32),
        (GRANITE, "mamba_n_groups", 5),
        (NEMOTRON_8B, "hybrid_override_pattern", "M-X"),
        (NEMOTRON_8B, "hybrid_override_pattern", "M-"),
        (NEMOTRON_8B, "hybrid_override_pattern", 7),
        (NEMOTRON_8B, "layers_block_type", 7),
        (NEMOTRON_8B, "n_groups", 5),
        (NEMOTRON_8B, "time_step_limit", [1, 0]),
        (NEMOTRON_8B, "sliding_window", 4096),
    ],
)
def test_what_cannot_run_is_refused_by_name(values, key, value):
    with pytest.raises(AbreastError, match=key):
        built(values, **{key: value})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"), [*(("qwen3_next", it) for it in FORMS), ("nemotron_h", "fp8"), ("nemotron_h", "awq")]
)
def test_quantized_fused_projections_match_the_dequantized_model(tmp_path, family, form):
    """Their parts begin within a block of scales, or a word of codes. No layer has a router, which rounding tips."""
    sizes = {"linear_key_head_dim": 22, "mlp_only_layers": [0, 1, 2]}
    if family == "nemotron_h":
        sizes = {"ssm_state_size": 18, "layers_block_type": ["linear_attention", "full_attention"]}
    check_quantized(tmp_path, form, CASES[family], lambda name: "linear_attn" in name or "mixer" in name, **sizes)
