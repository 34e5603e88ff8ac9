"""Mistral: Llama with a sliding window, in all layers or in some."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.settings import windows
from abreast.program.program import Program
from abreast.weights.view import TensorNames

OTHER_TYPES = ("ministral",)


def build(config: ModelConfig, names: TensorNames | None = None) -> Program:
    return decoder(Blocks(config.with_defaults(max_position_embeddings=131072)), windows(config, 4096), names)


def decoder(b: Blocks, layer_windows: list[int | None], names: TensorNames | None) -> Program:
    h = b.embedding()
    for layer, window in zip(b.layers, layer_windows, strict=True):
        h = b.add(h, b.self_attention(b.norm(h, f"{layer}.input_layernorm"), f"{layer}.self_attn", window=window))
        h = b.add(h, b.gated_mlp(b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"))
    return b.finish(h, names=names)
