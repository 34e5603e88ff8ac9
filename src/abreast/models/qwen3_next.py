"""Qwen3-Next: Qwen3.5's mixture, with the delta rule's projections fused. Some layers may keep a plain MLP."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import qwen3_5, qwen3_5_moe
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import qwen_mixture, qwen_sparse_layers
from abreast.program.op import Value
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(**qwen3_5_moe.DEFAULTS, num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)

    def mlp(b: Blocks, x: Value, name: str, index: int) -> Value:
        return qwen_mixture(b, x, name) if qwen_sparse_layers(b)[index] else b.gated_mlp(x, name)

    return qwen3_5.decoder(config, mlp, fused=True)
