"""Latent attention with quantized weights, through the self-test and Triton's kernels."""

import numpy as np
import pytest

from support.checkpoints import own_logprobs, random_ids, write_checkpoint
from support.gpus import on_gpu


@pytest.mark.slow
def test_the_kernels_pass_the_self_test_and_follow_the_plain_ops(tmp_path, gpu):
    sizes = {"kv_lora_rank": 80, "q_lora_rank": None, "qk_nope_head_dim": 20, "qk_rope_head_dim": 12, "v_head_dim": 14}
    heads, ids = {"num_attention_heads": 2, "num_key_value_heads": 2}, random_ids(20)
    folder = write_checkpoint(tmp_path, "minicpm3", num_hidden_layers=1, **heads, **sizes)
    options = {"quantization": "int8", "enforce_eager": True, "max_num_batched_tokens": 17}
    with on_gpu(folder, gpu, **options) as tuned, on_gpu(folder, gpu, tuned_kernels=False, **options) as plain:
        assert tuned._engine.executor.kernels >= {"attention", "quantized matmul"}
        assert np.abs(own_logprobs(tuned, ids) - own_logprobs(plain, ids)).max() < 1e-4
