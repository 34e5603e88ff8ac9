"""Ministral 3 and Devstral 2: Mistral whose queries grow with the position, past the trained context."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import mistral
from abreast.models.blocks import Blocks
from abreast.models.settings import one_window
from abreast.program.program import Program
from abreast.weights.view import TensorNames


def build(config: ModelConfig, names: TensorNames | None = None) -> Program:
    b = Blocks(config.with_defaults(max_position_embeddings=262144, head_dim=128, rms_norm_eps=1e-5), ramp=True)
    return mistral.decoder(b, [one_window(config, None)] * len(b.layers), names)
