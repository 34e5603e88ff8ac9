"""Qwen3.5's mixtures of experts, each with a gated shared expert."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import qwen3_5
from abreast.models.blocks.experts import qwen_mixture
from abreast.program.program import Program

OTHER_TYPES = ("qwen3_5_moe_text",)
DEFAULTS = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def build(config: ModelConfig) -> Program:
    config.with_defaults(**DEFAULTS, num_experts=256, num_experts_per_tok=8, norm_topk_prob=True)
    config.refuse("norm_topk_prob", True)
    config.refuse("mlp_only_layers", [])
    return qwen3_5.decoder(config, lambda b, x, name, _: qwen_mixture(b, x, name))
