"""Qwen1.5, Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.llama import decoder
from abreast.models.settings import qwen_windows
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    return decoder(config, qkv_bias=True, out_bias=False, windows=qwen_windows(config), default_context=32768)
