"""Where a GGUF file has each of a checkpoint's tensors."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# A module in the file, and its names in checkpoints. Of several for one module, the first that a file has counts.
# "a+b" is two tensors, one below the other. A whole name that begins with "=" takes no ".weight" or ".bias".
_OUTSIDE_LAYERS = {
    "token_embd": "embed_tokens embed_in wte word_embeddings",
    "position_embd": "wpe",
    "output_norm": "norm norm_f ln_f embedding_norm final_layer_norm final_layernorm",
    "token_embd_norm": "embedding_norm",
    "output": "lm_head embed_out output_layer",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_FUSED_QKV = "self_attn.qkv_proj self_attention.query_key_value attention.query_key_value attn.c_attn"
_FUSED_MLP = "mlp.gate_up_proj mlp.dense_h_to_4h"
_IN_LAYERS = {
    "attn_norm": "input_layernorm ln_1 operator_norm norm",
    "attn_q": "self_attn.q_proj mixer.q_proj",
    "attn_k": "self_attn.k_proj mixer.k_proj",
    "attn_v": "self_attn.v_proj mixer.v_proj",
    "attn_qkv": f"{_FUSED_QKV} linear_attn.in_proj_qkv",
    "attn_q+attn_k+attn_v": _FUSED_QKV,
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm",
    "attn_output": "self_attn.o_proj self_attn.out_proj mixer.o_proj self_attention.dense attention.dense attn.c_proj",
    "=attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_self_attn_layernorm",
    # Latent attention
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_k_b+attn_v_b": "self_attn.kv_b_proj",
    "attn_kv_b": "self_attn.kv_b_proj",
    # MLPs
    "ffn_norm": "post_attention_layernorm pre_feedforward_layernorm ln_2 ffn_norm",
    "ffn_gate_shexp+ffn_up_shexp": "shared_mlp.input_linear",
    "ffn_gate+ffn_up": f"{_FUSED_MLP} shared_mlp.input_linear",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj mlp.shared_experts.up_proj mixer.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj mlp.shared_experts.down_proj mixer.shared_experts.down_proj "
    "shared_mlp.output_linear",
    "ffn_gate": "mlp.gate_proj feed_forward.w1",
    "ffn_up": f"mlp.up_proj feed_forward.w3 mixer.up_proj mlp.c_fc {_FUSED_MLP}",
    "ffn_down": "mlp.down_proj feed_forward.w2 mixer.down_proj mlp.c_proj mlp.dense_4h_to_h shared_mlp.output_linear",
    "post_ffw_norm": "post_feedforward_layernorm post_mlp_layernorm",
    # Experts, which the file stacks
    "ffn_gate_inp": "mlp.gate mlp.router mixer.gate router.proj block_sparse_moe.gate block_sparse_moe.router.layer",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "=exp_probs_b.bias": "mlp.gate.e_score_correction_bias mixer.gate.e_score_correction_bias "
    "block_sparse_moe.e_score_correction_bias",
    "ffn_gate_exps": "experts.gate_proj experts.w1",
    "ffn_up_exps": "experts.up_proj experts.w3",
    "ffn_down_exps": "experts.down_proj experts.w2",
    "=ffn_gate_exps.weight+ffn_up_exps.weight": "mlp.experts.gate_up_proj",
    "=ffn_gate_exps.bias+ffn_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "=ffn_down_exps.weight": "mlp.experts.down_proj",
    "=ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    # Gemma 4
    "=ffn_gate_inp.scale": "router.scale",
    "=ffn_down_exps.scale": "router.per_expert_scale",
    "=layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    # Recurrent layers
    "attn_qkv+attn_gate": "linear_attn.in_proj_qkvz",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "mamba.in_proj mixer.in_proj linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "mamba.conv1d mixer.conv1d linear_attn.conv1d",
    "ssm_norm": "mamba.norm mixer.norm linear_attn.norm",
    "ssm_out": "mamba.out_proj mixer.out_proj linear_attn.out_proj",
    "=ssm_a": "mamba.A_log mixer.A_log linear_attn.A_log",
    "=ssm_d": "mamba.D mixer.D",
    "=ssm_dt.bias": "mamba.dt_bias mixer.dt_bias linear_attn.dt_bias",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
}
AFTER_ATTENTION = {"post_attention_layernorm": "post_attention_norm"}
"""For the architectures in which that norm is not called ``ffn_norm``."""

WITHIN = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
}
"""The converter may join modules. Each begins the joined one, or begins so many times its own size before the end."""

_NAME = re.compile(r"(?:.*?\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<suffix>\.weight|\.bias|)")
_EXPERT = re.compile(r".*experts\.(\d+)\.(.*)")


def _by_module(table: Mapping[str, str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for stored, modules in table.items():
        for module in modules.split():
            found.setdefault(module, []).append(stored)
    return found


_OUTSIDE, _INSIDE = _by_module(_OUTSIDE_LAYERS), _by_module(_IN_LAYERS)


class StoredName(NamedTuple):
    module: str
    """In the checkpoint, without its layer."""
    choices: list[list[str]]
    """Each is the file's tensors that make up the checkpoint's."""
    expert: int | None


def stored_name(name: str, renamed: Mapping[str, str]) -> StoredName:
    found = _NAME.fullmatch(name)
    assert found
    module, expert, prefix = found["module"], None, f"blk.{found['layer']}." if found["layer"] else ""
    if numbered := _EXPERT.fullmatch(module):
        module, expert = f"experts.{numbered[2]}", int(numbered[1])
    listed = _INSIDE.get(module, []) if prefix else _OUTSIDE.get(module.rpartition(".")[2], [])
    choices = [
        [prefix + part + ("" if each[0] == "=" else found["suffix"]) for part in each.lstrip("=").split("+")]
        for each in ([renamed[module]] if module in renamed else listed)
    ]
    return StoredName(module, choices, expert)
