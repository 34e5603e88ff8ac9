"""The settings of architectures with a recurrent state. A layer's tensors tell its kind."""

from abreast.checkpoint.gguf.dense import granite_multipliers
from abreast.checkpoint.gguf.metadata import Metadata, Settings
from abreast.checkpoint.gguf.mixtures import qwen_experts
from abreast.checkpoint.gguf.settings import deepseek_routing, experts, uniform_decoder

_NEMOTRON_LAYERS = {"ssm_in": "mamba", "attn_output": "attention", "ffn_gate_inp": "moe"}


def _layer_types(m: Metadata, other: str = "linear_attention") -> Settings:
    return {"layer_types": ["full_attention" if m.has("attn_output.weight", it) else other for it in m.layers]}


def qwen35(m: Metadata, model_type: str = "qwen3_5_text") -> Settings:
    m.ignore("rope.dimension_sections")  # M-RoPE, which for text is plain RoPE
    heads = m.count("ssm.time_step_rank")
    return (uniform_decoder(m, model_type) | _layer_types(m)) | {
        "linear_conv_kernel_dim": m.count("ssm.conv_kernel"),
        "linear_num_key_heads": m.count("ssm.group_count", most=heads),
        "linear_key_head_dim": m.count("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": m.count("ssm.inner_size") // heads,
    }


def qwen35moe(m: Metadata) -> Settings:
    return qwen35(m, "qwen3_5_moe_text") | qwen_experts(m)


def qwen3next(m: Metadata) -> Settings:
    return qwen35(m, "qwen3_next") | qwen_experts(m)


def lfm2(m: Metadata) -> Settings:
    return (uniform_decoder(m, "lfm2") | _layer_types(m, "conv")) | {
        "conv_L_cache": m.count("shortconv.l_cache"),
        "conv_bias": m.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
        "intermediate_size": m.shape("blk.0.ffn_up.weight")[0],  # some files' key has it before that adjustment
    }


def _mamba(m: Metadata) -> Settings:
    return {
        "mamba_d_conv": m.count("ssm.conv_kernel"),
        "mamba_n_groups": m.count("ssm.group_count"),
        "mamba_conv_bias": m.has("ssm_conv1d.bias"),
        **dict.fromkeys(("mamba_proj_bias", "use_bias"), m.has("ssm_in.bias")),
        **dict.fromkeys(("mamba_d_state", "ssm_state_size"), m.count("ssm.state_size")),
        **dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), m.count("ssm.time_step_rank")),
    }


def granitehybrid(m: Metadata) -> Settings:
    settings = uniform_decoder(m, "granitemoehybrid") | _layer_types(m) | _mamba(m)
    own = experts(m) if m.has("ffn_gate_inp.weight") else {"num_experts": 0}
    m.ignore("expert_used_count")
    shared = m.count("expert_shared_feed_forward_length", settings["intermediate_size"])
    return (settings | granite_multipliers(m, settings["head_dim"])) | {
        "num_local_experts": own["num_experts"],
        "num_experts_per_tok": own.get("num_experts_per_tok"),
        "shared_intermediate_size": shared,
        "mamba_expand": m.count("ssm.inner_size") / settings["hidden_size"],
        # The converter uses this key to say whether there is RoPE.
        "position_embedding_type": "rope" if m.flag("rope.scaling.finetuned", True) else "nope",
    }


def nemotron_h(m: Metadata) -> Settings:
    settings = uniform_decoder(m, "nemotron_h") | _mamba(m)
    routing = deepseek_routing(m)
    if m.has("ffn_gate_inp.weight"):
        settings |= experts(m) | routing
        settings["moe_shared_expert_intermediate_size"] = settings["shared_expert_intermediate_size"]
    m.ignore("expert_count", "expert_used_count", "expert_shared_feed_forward_length")
    kinds = ([kind for name, kind in _NEMOTRON_LAYERS.items() if m.has(f"{name}.weight", it)] for it in m.layers)
    return settings | {
        "layers_block_type": [(*found, "mlp")[0] for found in kinds],
        "mamba_head_dim": m.count("ssm.inner_size") // settings["mamba_num_heads"],
        "moe_latent_size": m.count("moe_latent_size", None),
    }
