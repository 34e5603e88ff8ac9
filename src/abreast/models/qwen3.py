"""Qwen3: Llama with a norm on each head's query and key."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.llama import decoder
from abreast.models.settings import qwen_windows
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    bias = config.flag("attention_bias", False)
    return decoder(
        config,
        qkv_bias=bias,
        out_bias=bias,
        qk_norm=True,
        windows=qwen_windows(config),
        default_head_dim=128,
        default_context=32768,
    )
