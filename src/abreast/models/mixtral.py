"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from abreast.checkpoint.model_config import ModelConfig
from abreast.models.llama import decoder
from abreast.models.settings import activation, expert_counts, one_window
from abreast.program.builder import Builder
from abreast.program.op import Value
from abreast.program.program import Program


def build(config: ModelConfig) -> Program:
    counts, width = expert_counts(config, 8, 2), config.count("intermediate_size")
    function = activation(config, "hidden_act", "silu")

    def experts(b: Builder, x: Value, index: int) -> Value:
        return b.experts(
            x, f"model.layers.{index}.block_sparse_moe", ("w1", "w3", "w2"), *counts, width, function, True
        )

    windows = one_window(config, None)
    return decoder(
        config,
        qkv_bias=False,
        out_bias=False,
        windows=windows,
        mixture=experts,
        default_context=131072,
        default_eps=1e-5,
        default_theta=1e6,
    )
