"""MiniCPM3: latent attention and a dense MLP, with multipliers on the embedding, the branches and the logits."""

import math

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.blocks.latent_attention import LatentBlocks
from abreast.options.kinds import real, whole
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    config.with_defaults(max_position_embeddings=32768, rms_norm_eps=1e-5, tie_word_embeddings=True)
    config.with_defaults(kv_lora_rank=256, qk_nope_head_dim=64, qk_rope_head_dim=32)
    config.with_defaults(v_head_dim=max(1, config.count("hidden_size") // config.count("num_attention_heads")))
    b, mlp_bias = LatentBlocks(config, paired=False, query_rank=768), config.flag("mlp_bias", False)
    depth = config.nullable("scale_depth", real(1e-30, 1e30), 1.4)
    base = config.nullable("dim_model_base", whole(1), 256)
    scale = depth / math.sqrt(len(b.layers)) if depth else 1.0
    h = b.embedding(config.number("scale_emb", 12))
    for layer in b.layers:
        h = b.residual(h, b.latent_attention(b.norm(h, f"{layer}.input_layernorm"), f"{layer}.self_attn"), scale)
        x = b.norm(h, f"{layer}.post_attention_layernorm")
        h = b.residual(h, b.gated_mlp(x, f"{layer}.mlp", bias=mlp_bias), scale)
    return b.finish(h, scale=base / b.hidden if base else 1.0)
