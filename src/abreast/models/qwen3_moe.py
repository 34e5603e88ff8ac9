"""Qwen3's mixtures of experts. Some layers may keep a plain MLP."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.llama import decoder
from abreast.models.settings import activation, expert_counts, one_window
from abreast.options.kinds import list_of, whole
from abreast.program.builder import Builder
from abreast.program.op import Value
from abreast.program.program import Program

_NAMES = "gate_proj", "up_proj", "down_proj"


def build(config: ModelConfig) -> Program:
    counts, width = expert_counts(config, 128, 8), config.count("moe_intermediate_size", 768)
    function, normalise = activation(config, "hidden_act", "silu"), config.flag("norm_topk_prob", False)
    plain = config.get("mlp_only_layers", list_of(whole(0), "a list of layers"), [])
    every, bias = config.count("decoder_sparse_step", 1), config.flag("attention_bias", False)

    def experts(b: Builder, x: Value, index: int) -> Value | None:
        if index in plain or (index + 1) % every:
            return None
        return b.experts(x, f"model.layers.{index}.mlp", _NAMES, *counts, width, function, normalise)

    windows = one_window(config, 4096) if config.flag("use_sliding_window", False) else ()
    return decoder(
        config, qkv_bias=bias, out_bias=bias, qk_norm=True, windows=windows, mixture=experts, default_context=32768
    )
