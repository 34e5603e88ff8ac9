"""The values of ``general.architecture`` that run: how to read their settings, and what the converter did to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from abreast.checkpoint.gguf import dense, hybrids, mixtures, orders
from abreast.checkpoint.gguf.metadata import Metadata, Settings
from abreast.checkpoint.gguf.names import AFTER_ATTENTION
from abreast.checkpoint.gguf.orders import Order
from abreast.checkpoint.gguf.settings import uniform_decoder


@dataclass(frozen=True)
class Architecture:
    settings: Callable[[Metadata], Settings]
    rows: Mapping[str, Order] = field(default_factory=dict)
    """By the checkpoint's module."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    columns: Mapping[str, Order] = field(default_factory=dict)


def _llama(m: Metadata) -> Settings:
    return mixtures.mixtral(m) if m.count("expert_count", 0) else dense.llama(m)


def _granite(m: Metadata) -> Settings:
    """A Granite 4 without Mamba layers is written as a Granite, but keeps their keys."""
    return hybrids.granitehybrid(m) if m.count("ssm.conv_kernel", 0) else dense.granite(m)


def _plain(model_type: str) -> Architecture:
    return Architecture(partial(uniform_decoder, model_type=model_type))


_PAIRS = {f"{block}.{part}_proj": orders.rope_pairs for block in ("self_attn", "mixer") for part in "qk"}
_EXPERT_PAIRS = dict.fromkeys(("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj_bias"), orders.alternating)
_VALUE_ROWS = {
    **{f"linear_attn.{it}": orders.value_heads for it in ("in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias")},
    **{f"linear_attn.{it}": orders.value_heads_last for it in ("in_proj_qkv", "conv1d")},
}
_VALUE_COLUMNS = {"linear_attn.out_proj": orders.value_heads}

ARCHITECTURES = {
    "llama": Architecture(_llama, _PAIRS),
    "mistral3": Architecture(dense.mistral3, _PAIRS),
    "smollm3": Architecture(dense.smollm3, _PAIRS),
    "granite": Architecture(_granite, _PAIRS),
    "minicpm": Architecture(dense.minicpm, _PAIRS),
    "qwen2": _plain("qwen2"),
    "qwen3": _plain("qwen3"),
    "glm4": _plain("glm4"),
    "chatglm": Architecture(dense.chatglm),
    "gemma2": Architecture(dense.gemma2, renamed=AFTER_ATTENTION),
    "gemma3": Architecture(dense.gemma3, renamed=AFTER_ATTENTION),
    "olmo2": Architecture(dense.olmo2, renamed=AFTER_ATTENTION),
    "command-r": Architecture(dense.command_r),
    "cohere2": Architecture(dense.cohere2),
    "phi3": Architecture(dense.phi3),
    "gpt2": Architecture(dense.gpt2),
    "gptneox": Architecture(dense.gptneox, {"attention.query_key_value": orders.qkv_by_head}),
    "qwen2moe": Architecture(mixtures.qwen2moe),
    "qwen3moe": Architecture(mixtures.qwen3moe),
    "glm4moe": Architecture(mixtures.glm4moe, renamed=AFTER_ATTENTION),
    "minimax-m2": Architecture(mixtures.minimax_m2),
    "gpt-oss": Architecture(mixtures.gpt_oss, _EXPERT_PAIRS, AFTER_ATTENTION),
    "gemma4": Architecture(mixtures.gemma4, renamed=AFTER_ATTENTION),
    "deepseek2": Architecture(mixtures.deepseek2),
    "minicpm3": Architecture(mixtures.minicpm3),
    "qwen35": Architecture(hybrids.qwen35, _VALUE_ROWS, AFTER_ATTENTION, _VALUE_COLUMNS),
    "qwen35moe": Architecture(hybrids.qwen35moe, _VALUE_ROWS, AFTER_ATTENTION, _VALUE_COLUMNS),
    "qwen3next": Architecture(
        hybrids.qwen3next, {"linear_attn.in_proj_qkvz": orders.qkvz_by_key_head}, AFTER_ATTENTION
    ),
    "lfm2": Architecture(hybrids.lfm2),
    "granitehybrid": Architecture(hybrids.granitehybrid, _PAIRS),
    "nemotron_h": Architecture(hybrids.nemotron_h, _PAIRS),
    "nemotron_h_moe": Architecture(hybrids.nemotron_h, _PAIRS),
}
