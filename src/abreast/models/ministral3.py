"""Ministral 3 and Devstral 2: Mistral whose queries grow with the position, past the trained context."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import mistral
from abreast.models.blocks import Blocks
from abreast.models.settings import one_window
from abreast.program.program import Program
from abreast.weights.view import TensorNames

_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}


def build(config: ModelConfig, names: TensorNames | None = None) -> Program:
    config.with_defaults(num_key_value_heads=8, rope_theta=1e6, rope_parameters=_YARN)
    b = Blocks(config.with_defaults(max_position_embeddings=262144, head_dim=128, rms_norm_eps=1e-5), ramp=True)
    return mistral.decoder(b, [one_window(config, None)] * len(b.layers), names)
