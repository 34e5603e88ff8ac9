"""The settings of published models, as their config.json has them, and the same with fewer layers."""

from typing import NamedTuple

_QWEN = {
    "head_dim": 256, "hidden_size": 2048, "num_key_value_heads": 2, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_value_head_dim": 128, "full_attention_interval": 4,
    "max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "vocab_size": 248320,
    "rope_parameters": {
        "mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25, "rope_theta": 1e7,
        "rope_type": "default",
    },
}  # fmt: skip
QWEN_2B = _QWEN | {
    "architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text", "num_hidden_layers": 24,
    "intermediate_size": 6144, "num_attention_heads": 8, "linear_num_value_heads": 16, "tie_word_embeddings": True,
}  # fmt: skip
QWEN_35B = _QWEN | {
    "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "num_hidden_layers": 40,
    "num_attention_heads": 16, "linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "tie_word_embeddings": False,
}  # fmt: skip
GEMMA_E2B = {
    "architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text", "num_hidden_layers": 35, "hidden_size": 1536,
    "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256,
    "global_head_dim": 512, "num_kv_shared_layers": 20, "use_double_wide_mlp": True, "sliding_window": 512,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "hidden_size_per_layer_input": 256,
    "vocab_size": 262144, "vocab_size_per_layer_input": 262144, "final_logit_softcapping": 30.0, "rms_norm_eps": 1e-6,
    "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}  # fmt: skip
GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880,
    "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
    "num_local_experts": 32, "num_experts_per_tok": 4, "attention_bias": True, "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 12, "swiglu_limit": 7.0, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072, "vocab_size": 201088, "tie_word_embeddings": False, "rope_theta": 150000,
    "rope_scaling": {
        "beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096,
        "rope_type": "yarn", "truncate": False,
    },
    "quantization_config": {"quant_method": "mxfp4"},
}  # fmt: skip
DEEPSEEK_V2_LITE = {
    "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "num_hidden_layers": 27,
    "hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "first_k_dense_replace": 1,
    "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1,
    "norm_topk_prob": False, "routed_scaling_factor": 1.0, "scoring_func": "softmax", "topk_method": "greedy",
    "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rms_norm_eps": 1e-6, "vocab_size": 102400,
    "max_position_embeddings": 163840, "tie_word_embeddings": False, "rope_theta": 10000,
    "rope_scaling": {
        "beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707,
        "original_max_position_embeddings": 4096, "type": "yarn",
    },
}  # fmt: skip
QWEN3_1_7B = {
    "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 2048,
    "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
    "vocab_size": 151936, "max_position_embeddings": 40960, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
    "tie_word_embeddings": True, "torch_dtype": "bfloat16",
}  # fmt: skip
QWEN3_0_6B = QWEN3_1_7B | {"hidden_size": 1024, "intermediate_size": 3072}
QWEN_0_8B = QWEN_2B | {"hidden_size": 1024, "intermediate_size": 3584}
QWEN3_30B = QWEN3_1_7B | {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 48,
    "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
    "moe_intermediate_size": 768, "norm_topk_prob": True, "tie_word_embeddings": False,
}  # fmt: skip


class Shape(NamedTuple):
    whole: dict
    layers: int
    """Those that are kept by default: whole periods of the kinds of layer."""
    changes: tuple = ()
    """Further settings that go with that cut."""

    def config(self, cut=True):
        """The vocabulary is cut as much as the layers, so that the head keeps its share of a step."""
        config = self.whole | {"torch_dtype": "bfloat16"}
        if not cut:
            return config
        vocabulary = config["vocab_size"] * self.layers // config["num_hidden_layers"] // 32 * 32
        config |= {key: vocabulary for key in config if key.startswith("vocab_size")}
        config |= {key: config[key][: self.layers] for key in config if key == "layer_types"}
        return config | {"num_hidden_layers": self.layers, **dict(self.changes)}


SHAPES = {
    "qwen3.5-2b": Shape(QWEN_2B, 24),
    "qwen3.5-35b-a3b": Shape(QWEN_35B, 4),
    "gemma-4-e2b": Shape(GEMMA_E2B, 10, (("num_kv_shared_layers", 5),)),
    "gpt-oss-20b": Shape(GPT_OSS_20B, 2),
    "deepseek-v2-lite": Shape(DEEPSEEK_V2_LITE, 4),
}
