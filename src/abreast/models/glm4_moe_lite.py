"""GLM-4.7-Flash: DeepSeek-V3 with other sizes, and a list of the layers that have experts."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks.experts import route_v3
from abreast.models.blocks.latent_attention import LatentBlocks
from abreast.models.deepseek_v2 import after_dense_layers, layers
from abreast.models.deepseek_v3 import without_prediction_layers
from abreast.options.kinds import SWITCH, choice, list_of
from abreast.program.program import Program

_MLP_TYPES = list_of(choice("dense", "sparse"), "a list of dense and sparse")


def build(config: ModelConfig) -> Program:
    config.with_defaults(n_routed_experts=64, num_experts_per_tok=4, n_shared_experts=1, moe_intermediate_size=1536)
    config.with_defaults(routed_scaling_factor=1.8, max_position_embeddings=202752, rms_norm_eps=1e-5)
    config.with_defaults(qk_nope_head_dim=192, v_head_dim=256)
    b = LatentBlocks(config, paired=bool(config.nullable("rope_interleave", SWITCH, True)), query_rank=768)
    listed = [kind == "sparse" for kind in config.get("mlp_layer_types", _MLP_TYPES, [])][: len(b.layers)]
    sparse = listed + after_dense_layers(b, 1)[len(listed) :]
    return b.finish(layers(b, sparse, route_v3), names=without_prediction_layers(b))
