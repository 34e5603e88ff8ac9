"""DeepSeek-V3 and R1, and Kimi K2: DeepSeek-V2 with a router of sigmoids."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import route_v3
from abreast.models.blocks.latent_attention import LatentBlocks
from abreast.models.deepseek_v2 import after_dense_layers, layers
from abreast.options.kinds import SWITCH, whole
from abreast.program.program import Program
from abreast.weights.view import TensorNames

OTHER_TYPES = ("kimi_k2",)


def build(config: ModelConfig) -> Program:
    config.with_defaults(n_routed_experts=256, num_experts_per_tok=8, n_shared_experts=1, moe_intermediate_size=2048)
    config.with_defaults(n_group=8, topk_group=4, routed_scaling_factor=2.5, max_position_embeddings=4096)
    b = LatentBlocks(config, paired=bool(config.nullable("rope_interleave", SWITCH, True)), query_rank=1536)
    return b.finish(layers(b, after_dense_layers(b, 3), route_v3), names=without_prediction_layers(b))


def without_prediction_layers(b: Blocks) -> TensorNames:
    """More layers may follow the last, each to predict a further token."""
    config = b.config
    count = config.get("num_nextn_predict_layers", whole(0, 64), config.get("num_mtp_layers", whole(0, 64), 1))
    return TensorNames(unused=tuple(f"model.layers.{len(b.layers) + index}.*" for index in range(count)))
