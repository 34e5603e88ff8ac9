"""DeepSeek-V2: latent attention, and after the first layers a mixture of routed and shared experts."""

from collections.abc import Callable, Sequence

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks import Blocks
from abreast.models.blocks.experts import deepseek_mixture, route_v2
from abreast.models.blocks.latent_attention import LatentBlocks
from abreast.options.kinds import whole
from abreast.program.op import Routing, Value
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(n_routed_experts=64, n_shared_experts=2, moe_intermediate_size=1407)
    config.refuse("mlp_bias", False)
    b = LatentBlocks(config, paired=True, query_rank=1536)
    return b.finish(layers(b, after_dense_layers(b, 0), route_v2))


def after_dense_layers(b: Blocks, default: int) -> list[bool]:
    """Whether each layer has experts."""
    b.config.refuse("moe_layer_freq", 1)  # its makers' code honours it, and transformers does not
    first = b.config.get("first_k_dense_replace", whole(0), default)
    return [index >= first for index in range(len(b.layers))]


def layers(b: LatentBlocks, sparse: Sequence[bool], router: Callable[[Blocks, Value, str], Routing]) -> Value:
    h = b.embedding()
    for layer, has_experts in zip(b.layers, sparse, strict=True):
        h = b.add(h, b.latent_attention(b.norm(h, f"{layer}.input_layernorm"), f"{layer}.self_attn"))
        x, mlp = b.norm(h, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"
        h = b.add(h, deepseek_mixture(b, x, mlp, router) if has_experts else b.gated_mlp(x, mlp))
    return h
