"""The settings that most architectures share, as config.json spells them."""

from abreast.checkpoint.gguf.metadata import FACTOR_TENSORS, LONGEST, MOST_HEADS, Metadata, Settings
from abreast.checkpoint.model_config import REQUIRED
from abreast.options.kinds import SWITCH, TEXT, Kind, real, whole


def decoder(m: Metadata, model_type: str, rope_width: int | None = None) -> Settings:
    """RoPE turns a share of ``rope_width`` columns, which are a head unless they are given."""
    if not m.flag("attention.causal", True):
        raise m.unsupported("attention.causal", "so it is a model that reads text and writes none")
    hidden, heads = m.count("embedding_length"), m.count("attention.head_count", most=MOST_HEADS)
    head_dim = m.count("attention.key_length", max(1, hidden // heads), MOST_HEADS)
    eps = m.number("attention.layer_norm_rms_epsilon", m.number("attention.layer_norm_epsilon", None) or REQUIRED)
    return {
        "model_type": model_type,
        "vocab_size": m.shape("token_embd.weight")[0],
        "hidden_size": hidden,
        "num_hidden_layers": len(m.layers),
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": m.get("context_length", whole(1, LONGEST)),
        "tie_word_embeddings": not m.has("output.weight"),
        "attention_bias": m.has("attn_q.bias") or m.has("attn_qkv.bias"),
        "mlp_bias": m.has("ffn_up.bias") or m.has("ffn_up_shexp.bias"),
        "rope_parameters": _rope(m, rope_width or head_dim),
        **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "layernorm_epsilon"), eps),
    }


def uniform_decoder(m: Metadata, model_type: str, rope_width: int | None = None) -> Settings:
    """One whose layers all have the same sizes."""
    settings = decoder(m, model_type, rope_width)
    kv_heads = m.count("attention.head_count_kv", settings["num_attention_heads"], MOST_HEADS)
    return settings | {"num_key_value_heads": kv_heads, "intermediate_size": m.count("feed_forward_length", None)}


def _rope(m: Metadata, width: int) -> Settings:
    turned = m.count("rope.dimension_count", width)
    share = 1.0 if turned == width else (turned + 0.5) / width  # so that it is not rounded down
    rope: Settings = {"rope_theta": m.number("rope.freq_base", 1e4), "partial_rotary_factor": share}
    kind = m.get("rope.scaling.type", TEXT, "linear")
    factor = m.number("rope.scaling.factor", m.number("rope.scale_linear", 1.0))
    gain = m.number("rope.scaling.yarn_attn_factor", m.number("rope.scaling.attn_factor", None))
    trained = {"original_max_position_embeddings": m.get("rope.scaling.original_context_length", whole(0), 0) or None}
    # Llama 3's scaling is stored as a divisor for each frequency, which is what LongRoPE's factors are.
    divisors, long, short = FACTOR_TENSORS
    if m.has(long) or m.has(divisors):
        if factor != 1 and kind in ("linear", "yarn"):
            raise m.unsupported("rope.scaling.factor", "and has a factor for each frequency too")
        long, short = (long, short) if m.has(long) else (divisors, divisors)
        factors = {"long_factor": m.factors(long), "short_factor": m.factors(short), "attention_factor": gain or 1.0}
        return rope | trained | factors | {"rope_type": "longrope"}
    if kind == "yarn":
        betas = {f"beta_{end}": m.number(f"rope.scaling.yarn_beta_{end}", None) for end in ("fast", "slow")}
        rope |= {"truncate": m.get("rope.scaling.yarn_truncate", SWITCH, None), "attention_factor": gain}
        rope["extrapolation_factor"] = m.get("rope.scaling.yarn_ext_factor", real(-1), None)
        return rope | trained | betas | {"rope_type": "yarn", "factor": factor}
    if kind not in ("none", "linear"):
        raise m.unsupported("rope.scaling.type")
    return rope | ({"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else {})


def windows(m: Metadata, period: int, default: int | None = None) -> Settings:
    """Unless the file lists the layers, all but each ``period``-th have the window."""
    window, key = m.count("attention.sliding_window", default, LONGEST), "attention.sliding_window_pattern"
    pattern = m.get(key, Kind("a number, or a list", lambda value: value), period)
    if isinstance(pattern, list):
        slides = m.switches(key) or []
    else:
        period = m.count(key, len(m.layers) + 1 if pattern == 0 else period)
        slides = [(index + 1) % period > 0 for index in m.layers]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window, "layer_types": kinds}


def local_rope(m: Metadata, full: Settings, theta: float) -> Settings:
    """For a model whose layers with a window have a plain RoPE of their own."""
    local = {"rope_theta": m.number("rope.freq_base_swa", theta)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


def experts(m: Metadata) -> Settings:
    first = next((index for index in m.layers if m.has("ffn_down_exps.weight", index)), 0)
    shared = m.count("expert_shared_feed_forward_length", None)
    if m.has("ffn_down_shexp.weight", first):
        shared = m.shape(f"blk.{first}.ffn_down_shexp.weight")[-1]
    return {
        "num_experts": m.count("expert_count"),
        "num_experts_per_tok": m.count("expert_used_count"),
        "moe_intermediate_size": m.shape(f"blk.{first}.ffn_down_exps.weight")[-1],
        "shared_expert_intermediate_size": shared,
    }


def deepseek_routing(m: Metadata, groups: int = 1, kept: int = 1) -> Settings:
    """``groups`` and ``kept`` are for a file that gives none. A router has a bias if it takes sigmoids."""
    usual = 2 if m.has("exp_probs_b.bias") else 1
    if m.count("expert_gating_func", usual) != usual:
        raise m.unsupported("expert_gating_func")
    if stored := m.count("expert_group_count", None):
        groups = kept = stored
    return {
        "n_group": groups,
        "topk_group": m.count("expert_group_used_count", kept),
        "n_shared_experts": m.count("expert_shared_count", 0),
        "first_k_dense_replace": m.count("leading_dense_block_count", 0),
        "routed_scaling_factor": m.number("expert_weights_scale", 1.0),
        "norm_topk_prob": m.flag("expert_weights_norm", False),
    }
