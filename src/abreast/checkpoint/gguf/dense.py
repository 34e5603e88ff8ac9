"""The settings of architectures with attention in each layer and no experts.

What the converter does not record has the value that llama.cpp assumes, which is that of the published models.
"""

from abreast.checkpoint.gguf.metadata import Metadata, Settings
from abreast.checkpoint.gguf.settings import local_rope, uniform_decoder, windows

_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


def llama(m: Metadata) -> Settings:
    window = m.count("attention.sliding_window", None)
    return uniform_decoder(m, "mistral" if window else "llama") | {"sliding_window": window}


def mistral3(m: Metadata) -> Settings:
    settings = uniform_decoder(m, "ministral3")
    settings["rope_parameters"]["llama_4_scaling_beta"] = m.number("attention.temperature_scale", None)
    if exponent := m.number("rope.scaling.yarn_log_multiplier", None):
        settings["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": exponent}
    return settings


def smollm3(m: Metadata) -> Settings:
    has_rope = m.switches("attention.rope_pattern")
    return uniform_decoder(m, "smollm3") | {"no_rope_layers": [int(it) for it in has_rope or ()] or None}


def _gemma(m: Metadata, model_type: str) -> Settings:
    """The scale of the scores is not stored. The 27B models, known by their depth, have another than the rest."""
    settings = uniform_decoder(m, model_type)
    is_largest = len(m.layers) == _GEMMA_27B_LAYERS[model_type]
    scalar = settings["hidden_size"] / settings["num_attention_heads"] if is_largest else settings["head_dim"]
    return settings | {
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": m.number("final_logit_softcapping", None),
    }


def gemma2(m: Metadata) -> Settings:
    cap = m.number("attn_logit_softcapping", 50.0)
    return _gemma(m, "gemma2") | windows(m, 2, 4096) | {"attn_logit_softcapping": cap}


def gemma3(m: Metadata) -> Settings:
    settings = _gemma(m, "gemma3_text")
    return settings | windows(m, 6) | local_rope(m, settings["rope_parameters"], 1e4)


def command_r(m: Metadata, model_type: str = "cohere") -> Settings:
    own = {"logit_scale": m.number("logit_scale", 1.0), "use_qk_norm": m.has("attn_q_norm.weight")}
    return uniform_decoder(m, model_type) | own


def cohere2(m: Metadata) -> Settings:
    return command_r(m, "cohere2") | windows(m, 4)


def chatglm(m: Metadata) -> Settings:
    """Its tensors are those of either form that GLM-4 was published in."""
    settings = uniform_decoder(m, "glm")
    rope = settings["rope_parameters"]
    is_half = int(rope["partial_rotary_factor"] * settings["head_dim"]) * 2 == settings["head_dim"]
    if not m.has("attn_qkv.weight") or not is_half or "rope_type" in rope:
        return settings
    return settings | {
        "model_type": "chatglm",
        "num_layers": len(m.layers),
        "ffn_hidden_size": settings["intermediate_size"],
        "padded_vocab_size": settings["vocab_size"],
        "kv_channels": settings["head_dim"],
        "multi_query_attention": True,
        "multi_query_group_num": settings["num_key_value_heads"],
        "add_qkv_bias": settings["attention_bias"],
        "seq_length": settings["max_position_embeddings"],
        "rope_ratio": rope["rope_theta"] / 1e4,
    }


def phi3(m: Metadata) -> Settings:
    return uniform_decoder(m, "phi3") | {"sliding_window": m.count("attention.sliding_window", None, 2**31 - 1)}


def granite_multipliers(m: Metadata, head_dim: int) -> Settings:
    return {
        "embedding_multiplier": m.number("embedding_scale", 1.0),
        "residual_multiplier": m.number("residual_scale", 1.0),
        "attention_multiplier": m.number("attention.scale", head_dim**-0.5),
        "logits_scaling": m.number("logit_scale", 1.0),
    }


def granite(m: Metadata) -> Settings:
    if not m.flag("rope.scaling.finetuned", True):  # which here says whether it has RoPE
        raise m.unsupported("rope.scaling.finetuned")
    settings = uniform_decoder(m, "granite")
    return settings | granite_multipliers(m, settings["head_dim"])


def minicpm(m: Metadata) -> Settings:
    settings, root = uniform_decoder(m, "minicpm"), len(m.layers) ** 0.5
    return settings | {
        "scale_emb": m.number("embedding_scale", 12.0),
        "scale_depth": m.number("residual_scale", 1.4 / root) * root,
        "dim_model_base": settings["hidden_size"] / m.number("logit_scale", settings["hidden_size"] / 256),
    }


def olmo2(m: Metadata) -> Settings:
    settings, own = uniform_decoder(m, "olmo2"), windows(m, 4)
    if not own["sliding_window"]:
        return settings
    rope = settings["rope_parameters"]
    return settings | own | local_rope(m, rope, rope["rope_theta"]) | {"model_type": "olmo3"}


def gptneox(m: Metadata) -> Settings:
    return uniform_decoder(m, "gpt_neox") | {"use_parallel_residual": m.flag("use_parallel_residual", True)}


def gpt2(m: Metadata) -> Settings:
    settings = uniform_decoder(m, "gpt2")
    keys = {"n_embd": "hidden_size", "n_head": "num_attention_heads", "n_inner": "intermediate_size"}
    settings |= {"n_layer": len(m.layers), "n_positions": m.shape("position_embd.weight")[0]}
    return settings | {own: settings[usual] for own, usual in keys.items()}
