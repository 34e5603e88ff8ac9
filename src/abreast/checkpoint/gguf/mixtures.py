"""The settings of mixtures of experts, of latent attention, and of Gemma 4."""

from abreast.checkpoint.gguf.metadata import Metadata, Settings
from abreast.checkpoint.gguf.settings import decoder, deepseek_routing, experts, local_rope, uniform_decoder, windows

_MOST_COLUMNS = 4096
_GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}
"""Of DeepSeek-V2 and V3, by hidden size and experts, and how many are kept. Their first files do not say."""


def mixtral(m: Metadata) -> Settings:
    return uniform_decoder(m, "mixtral") | experts(m)


def qwen_experts(m: Metadata, normalised: bool = True) -> Settings:
    plain = [index for index in m.layers if not m.has("ffn_gate_inp.weight", index)]
    return experts(m) | {"mlp_only_layers": plain, "norm_topk_prob": normalised}


def qwen2moe(m: Metadata) -> Settings:
    settings = uniform_decoder(m, "qwen2_moe")
    return settings | qwen_experts(m, normalised=False) | {"qkv_bias": settings["attention_bias"]}


def qwen3moe(m: Metadata) -> Settings:
    return uniform_decoder(m, "qwen3_moe") | qwen_experts(m)


def glm4moe(m: Metadata) -> Settings:
    m.ignore("rope.dimension_sections")  # M-RoPE, which for text is plain RoPE
    own = {"use_qk_norm": m.has("attn_q_norm.weight")}
    return uniform_decoder(m, "glm4_moe") | experts(m) | deepseek_routing(m) | own


def minimax_m2(m: Metadata) -> Settings:
    if m.count("expert_gating_func", 2) != 2:
        raise m.unsupported("expert_gating_func")
    return uniform_decoder(m, "minimax_m2") | experts(m)


def gpt_oss(m: Metadata) -> Settings:
    settings = uniform_decoder(m, "gpt_oss") | experts(m) | windows(m, 2)
    rope = settings["rope_parameters"]
    if rope.get("rope_type") == "yarn" and rope["truncate"] is None:  # the first files do not say
        rope["truncate"] = False
    return settings


def _latent(m: Metadata, model_type: str) -> Settings:
    """Files that store ``kv_b_proj`` whole have a head's sizes under the usual keys."""
    turned = m.count("rope.dimension_count", most=_MOST_COLUMNS)
    settings = uniform_decoder(m, model_type, turned)
    return settings | {
        "num_key_value_heads": settings["num_attention_heads"],
        "q_lora_rank": m.count("attention.q_lora_rank", None),
        "kv_lora_rank": m.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": m.count("attention.key_length_mla", settings["head_dim"]) - turned,
        "v_head_dim": m.count("attention.value_length_mla", m.count("attention.value_length", None)),
        "attention_bias": m.has("attn_kv_a_mqa.bias"),
    }


def deepseek2(m: Metadata) -> Settings:
    """DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash. Only the first lacks a bias in its router."""
    settings = _latent(m, "deepseek_v3" if m.has("exp_probs_b.bias") else "deepseek_v2")
    settings |= deepseek_routing(m, *_GROUPS.get((settings["hidden_size"], m.count("expert_count")), ()))
    settings |= experts(m) | ({} if m.has("exp_probs_b.bias") else {"topk_method": "group_limited_greedy"})
    # A tenth of mscale_all_dim is stored. In each published model, mscale equals that.
    if tenth := m.number("rope.scaling.yarn_log_multiplier", None):
        settings["rope_parameters"] |= dict.fromkeys(("mscale", "mscale_all_dim"), round(tenth * 10, 6))
    return settings


def minicpm3(m: Metadata) -> Settings:
    """Its multipliers are not stored, and are the family's defaults."""
    return _latent(m, "minicpm3")


def gemma4(m: Metadata) -> Settings:
    settings, kinds = decoder(m, "gemma4_text"), windows(m, 6)
    wide, narrow = settings["head_dim"], m.count("attention.key_length_swa", most=_MOST_COLUMNS)
    if m.count("rope.dimension_count_swa", narrow) != narrow:
        raise m.unsupported("rope.dimension_count_swa")
    # The divisor of a frequency is 1, or so large that its columns do not turn.
    stored = settings["rope_parameters"]
    turning = sum(divisor == 1 for divisor in m.factors("rope_freqs.weight"))
    rope = {"rope_type": "proportional", "rope_theta": stored["rope_theta"]}
    rope["partial_rotary_factor"] = min(1.0, (2 * turning + 0.5) / wide)
    slides = [kind == "sliding_attention" for kind in kinds["layer_types"]]
    kv_heads, widths = m.by_layer("attention.head_count_kv"), m.by_layer("feed_forward_length")
    first_global = slides.index(False) if False in slides else 0
    has_values = m.has("attn_v.weight", first_global) or m.has("attn_qkv.weight", first_global)
    if has_experts := m.has("ffn_gate_inp.weight"):
        settings |= experts(m) | {"top_k_experts": m.count("expert_used_count")}
    heads = [
        {"head_dim": narrow if each else wide, "num_key_value_heads": count}
        for each, count in zip(slides, kv_heads, strict=True)
    ]
    return (settings | kinds | local_rope(m, rope, 1e4) | heads[0]) | {
        "per_layer_config": {str(index): own for index, own in enumerate(heads)},
        "attention_k_eq_v": not has_values,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": m.count("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": m.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": settings["vocab_size"],
        "enable_moe_block": has_experts,
        "final_logit_softcapping": m.number("final_logit_softcapping", None),
    }
