"""Mistral: Llama with a sliding window."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.llama import decoder
from abreast.models.settings import one_window
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    return decoder(config, qkv_bias=False, out_bias=False, windows=one_window(config, 4096), default_context=131072)
