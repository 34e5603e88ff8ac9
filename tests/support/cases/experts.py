"""Mixtures of experts, and Gemma 4."""

from support.cases.case import Case

MOE = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "head_dim": 24}

CASES = {
    "mixtral": Case("mixtral", {"num_local_experts": 5, "sliding_window": 33, "intermediate_size": 72}),
    "qwen3_moe": Case("qwen3_moe", {**MOE, "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 40}),
    "qwen3_moe partly dense": Case(
        "qwen3_moe",
        {**MOE, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
}
