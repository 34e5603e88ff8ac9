"""Families with attention in each layer and no experts, and the RoPE scalings."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from support.cases.case import Case
from support.checkpoints import EOS, PAD, VISION, edit_json, shards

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


def with_pixtral(text_type):
    def nest(text):
        return {"text_config": text | {"model_type": text_type}, "vision_config": VISION, "tie_word_embeddings": False}

    return nest


def sharpen(model):
    """Normed queries and keys give nearly even attention, in which a wrong key would hardly show."""
    for name, gain in model.named_parameters():
        if name.endswith("q_norm.weight"):
            gain *= 3


def as_minicpm(folder):
    """The same multipliers as MINICPM_AS_GRANITE, in a config without a model_type, as the first ones were."""
    settings = {"scale_emb": 3, "scale_depth": 0.9, "dim_model_base": 120, "architectures": ["MiniCPMForCausalLM"]}
    edit_json(folder / "config.json", drop=[*MINICPM_AS_GRANITE, "model_type", "tie_word_embeddings"], **settings)


def as_chatglm(folder):
    """Under the names in the makers' modeling_chatglm.py, where one layer holds q, k and v."""
    tensors = {name: tensor for path in shards(folder) for name, tensor in load_file(path).items()}
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "query_key_value")] = torch.cat(parts)
    for old, new in CHATGLM_NAMES.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    for path in list(folder.glob("model*")):
        path.unlink()
    save_file(tensors | {"transformer.rotary_pos_emb.inv_freq": torch.ones(4)}, folder / "model.safetensors")
    glm = json.loads((folder / "config.json").read_text())
    config = {"model_type": "chatglm", "add_qkv_bias": True, "multi_query_attention": True, "rope_ratio": 0.5}
    (folder / "config.json").write_text(json.dumps(config | {new: glm[old] for new, old in CHATGLM_KEYS.items()}))


CHATGLM_NAMES = {
    "^model.embed_tokens": "transformer.embedding.word_embeddings",
    "^model.norm": "transformer.encoder.final_layernorm",
    "^model.layers": "transformer.encoder.layers",
    "^lm_head": "transformer.output_layer",
    "self_attn": "self_attention",
    "o_proj": "dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}
CHATGLM_KEYS = {
    **{key: key for key in ("hidden_size", "num_attention_heads", "eos_token_id")},
    "num_layers": "num_hidden_layers",
    "ffn_hidden_size": "intermediate_size",
    "padded_vocab_size": "vocab_size",
    "kv_channels": "head_dim",
    "multi_query_group_num": "num_key_value_heads",
    "layernorm_epsilon": "rms_norm_eps",
    "seq_length": "max_position_embeddings",
}
MINICPM_AS_GRANITE = {
    "embedding_multiplier": 3,
    "residual_multiplier": 0.9 / 2**0.5,
    "attention_multiplier": 16**-0.5,
    "logits_scaling": 96 / 120,
}
GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 1.5}
LARGER = {"intermediate_size": 352}
"""So that at 4 bits the model is still larger than the buffers that would stream it."""
COHERE = {"use_qk_norm": True, "attention_bias": True, "logit_scale": 0.7}
GLM = {"head_dim": 36, "pad_token_id": PAD}
LONGROPE = {"short_factor": [1, 1, 1.1, 1.2, 1.3, 1.5], "long_factor": [1, 1.5, 2.5, 4, 7, 9]}
PHI3 = {**LARGER, "original_max_position_embeddings": 16, "pad_token_id": PAD, "sliding_window": 200}
PHI3 |= scaled("longrope", partial_rotary_factor=0.75, **LONGROPE)
RAMP = scaled("yarn", factor=16.0, original_max_position_embeddings=64, llama_4_scaling_beta=0.2)
MIXED = {"sliding_window": 40, "layer_types": [SLIDING, FULL]}
OLMO3_ROPE = {FULL: scaled("yarn", **YARN)["rope_parameters"], SLIDING: {"rope_type": "default", "rope_theta": 900.0}}
SMOLLM3 = {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 40, "pad_token_id": PAD}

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
    "cohere": Case("cohere", {**COHERE, "num_hidden_layers": 4, "adjust": sharpen}),
    "cohere2": Case("cohere2", {**LARGER, **MIXED, "logit_scale": 0.7}),
    "glm": Case("glm", GLM),
    "glm4": Case("glm4", GLM),
    "chatglm": Case("glm", GLM | scaled("default", partial_rotary_factor=0.5), as_chatglm, "chatglm"),
    "phi3": Case("phi3", PHI3),
    "ministral3": Case("ministral3", {"head_dim": 24, **RAMP}),
    "mistral3": Case("mistral3", {"head_dim": 24, **RAMP, "nest": with_pixtral("ministral3")}),
    "granite": Case("granite", {**GRANITE, "attention_bias": True, "mlp_bias": True}),
    "minicpm": Case("granite", {**LARGER, **MINICPM_AS_GRANITE, "tie_word_embeddings": True}, as_minicpm, "minicpm"),
    "olmo2": Case("olmo2", {"attention_bias": True, "adjust": sharpen}),
    "olmo3": Case("olmo3", {**MIXED, "rope_parameters": OLMO3_ROPE, "adjust": sharpen}),
    "smollm3": Case("smollm3", LARGER | SMOLLM3),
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
