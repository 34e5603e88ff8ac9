"""Qwen3-Next: Qwen3.5's mixture, with the delta rule's projections fused. Some layers may keep a plain MLP."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models import qwen3_5, qwen3_5_moe
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import qwen_mixture
from abreast.options.kinds import list_of, whole
from abreast.program.op import Value
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(**qwen3_5_moe.DEFAULTS, num_experts=512, num_experts_per_tok=10, norm_topk_prob=True)
    plain = config.get("mlp_only_layers", list_of(whole(0), "a list of layers"), [])
    every = config.count("decoder_sparse_step", 1)

    def mlp(b: Blocks, x: Value, name: str, index: int) -> Value:
        return b.gated_mlp(x, name) if index in plain or (index + 1) % every else qwen_mixture(b, x, name)

    return qwen3_5.decoder(config, mlp, fused=True)
