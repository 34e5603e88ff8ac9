"""Published models with a few of their layers, and a rehearsal's tiny versions of them."""

from typing import NamedTuple

import family_shapes as published

LLAMA_8B = {
    "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192,
    "rope_theta": 5e5, "rms_norm_eps": 1e-5,
}  # fmt: skip
_TINY = {
    "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "global_head_dim": 32, "vocab_size": 256,
    "vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 16, "num_experts": 4, "num_local_experts": 4,
    "n_routed_experts": 4, "num_experts_per_tok": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "kv_lora_rank": 32, "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16, "v_head_dim": 16,
}  # fmt: skip


class Shape(NamedTuple):
    whole: dict
    gib: int
    """What its check takes of a GPU. The most is taken by the reference, in float32."""
    layers: int = 2
    changes: tuple = ()

    def config(self, tiny, layers=None):
        layers = layers or (1 if tiny and not self.changes else self.layers)
        config = self.whole | {"num_hidden_layers": layers, "torch_dtype": "bfloat16"} | dict(self.changes)
        config.pop("quantization_config", None)
        if "layer_types" in config:
            config["layer_types"] = config["layer_types"][: self.layers]
        if tiny:
            config |= {key: size for key, size in _TINY.items() if key in config}
            config |= {"num_key_value_heads": 2} if "kv_lora_rank" in config else {}
        return config


_FEWER_TOKENS = (("vocab_size", 32768),)
_BOTH_KINDS = ("layer_types", ["sliding_attention", "full_attention"] * 2), ("num_kv_shared_layers", 2)
MODELS = {
    "llama-8b": Shape(LLAMA_8B, 10),
    "qwen3-1.7b": Shape(published.QWEN3_1_7B, 5),
    "qwen3.5-35b-a3b": Shape(published.QWEN_35B, 11, 2, (*_FEWER_TOKENS, ("full_attention_interval", 2))),
    "gpt-oss-20b": Shape(published.GPT_OSS_20B, 5, 2, _FEWER_TOKENS),
    "deepseek-v2-lite": Shape(published.DEEPSEEK_V2_LITE, 5, 2, _FEWER_TOKENS),
    "gemma-4-e2b": Shape(published.GEMMA_E2B, 6, 4, _BOTH_KINDS),
}
