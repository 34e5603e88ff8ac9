"""``kv_cache_dtype`` on whole models. The oracle is transformers in float32."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from abreast import LLM
from abreast.core.errors import ConfigError
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model
from abreast.runner.select import intended_method

from support.checkpoints import TOKENS, oracle_logprobs, own_logprobs, random_ids, write_checkpoint, write_config_only

IDS = random_ids(90)


def logprobs(folder, **options):
    with LLM(folder, device="cpu", max_logprobs=-1, **options) as llm:
        return own_logprobs(llm, IDS)


def error(folder, rows):
    return np.abs(rows - oracle_logprobs(folder, IDS)[:-1, :TOKENS]).mean()


def write_qwen2(folder, bias=0, value_gain=1):
    """The bias is in each key's slowest pair, as in the published models. The gain is in one channel of the values."""

    def adjust(model):
        for layer in (it.self_attn for it in model.model.layers):
            layer.k_proj.bias[layer.head_dim - 1 :: layer.head_dim] += bias
            layer.v_proj.weight[3] *= value_gain
            layer.v_proj.bias[3] *= value_gain
            layer.o_proj.weight.view(len(layer.o_proj.weight), 2, -1, layer.head_dim)[:, 0, :, 3] /= value_gain

    return write_checkpoint(folder, "qwen2", adjust=adjust)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return write_qwen2(tmp_path_factory.mktemp("biased"), bias=400)


def test_float32_keeps_the_digits_of_keys_with_a_bias_of_400(biased):
    assert error(biased, logprobs(biased, kv_cache_dtype="float32")) < error(biased, logprobs(biased)) / 10


def test_int8_loses_no_more_with_a_bias_of_400_or_a_large_channel_of_values(biased, tmp_path):
    plain, uneven = write_qwen2(tmp_path / "plain"), write_qwen2(tmp_path / "uneven", value_gain=256)
    usual = error(plain, logprobs(plain, kv_cache_dtype="int8"))
    assert usual < 0.05
    for folder, backend in (biased, "cpu"), (biased, "torch"), (uneven, "cpu"):
        assert error(folder, logprobs(folder, kv_cache_dtype="int8", backend=backend)) < 1.5 * usual


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 7, "num_threads": 3},
        {"tensor_parallel_size": 3},
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_int8_keeps_its_bits(biased, options):
    assert_array_equal(logprobs(biased, kv_cache_dtype="int8", **options), logprobs(biased, kv_cache_dtype="int8"))


@pytest.mark.slow
def test_int8_with_windows_and_layers_that_share_a_cache(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    settings = {"num_hidden_layers": 4, "layer_types": kinds, "num_kv_shared_layers": 2, "sliding_window": 20}
    folder = write_checkpoint(tmp_path, "gemma4_text", global_head_dim=16, hidden_size_per_layer_input=0, **settings)
    assert error(folder, logprobs(folder, kv_cache_dtype="int8", max_num_batched_tokens=16)) < 0.1


def test_fp8_runs_as_int8_and_the_method_says_so(biased, capsys):
    config = EngineConfig.from_options({"model": str(biased), "kv_cache_dtype": "fp8_e4m3", "device": "cpu"})
    assert config.kv_cache_dtype == "int8" and "'fp8_e4m3' runs as 'int8'" in capsys.readouterr().err
    model = open_model(config)
    with LLM(biased, device="cpu", kv_cache_dtype="fp8") as llm:
        assert llm._engine.executor.info.method == intended_method(config, model.program, model.source)
        assert llm._engine.executor.info.method == "cpu, int8 KV cache"


def test_what_cannot_work_is_refused_by_name(biased, tmp_path):
    with pytest.raises(ConfigError, match=r"kv_cache_dtype='float32'.*dtype='float32'"):
        LLM(biased, device="cpu", backend="torch", dtype="bfloat16", kv_cache_dtype="float32")
    settings = {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None, "first_k_dense_replace": 2}
    with pytest.raises(ConfigError, match=r"kv_cache_dtype='int8'.*latent attention"):
        LLM(write_config_only(tmp_path, model_type="deepseek_v2", **settings), kv_cache_dtype="int8")


@pytest.mark.slow
def test_tritons_kernels_for_int8_pass_their_self_test(biased, gpu):
    options = {"backend": "torch", "dtype": "float32", "kv_cache_dtype": "int8", "max_tuning_seconds": 0}
    with LLM(biased, device=gpu, max_logprobs=-1, max_model_len=64, enforce_eager=True, **options) as llm:
        assert llm._engine.executor.kernels >= {"attention", "int8 cache"}
        rows = own_logprobs(llm, IDS[:20])
    assert np.abs(rows - oracle_logprobs(biased, IDS[:20])[:-1, :TOKENS]).mean() < 0.05
