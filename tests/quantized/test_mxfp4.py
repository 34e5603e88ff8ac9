"""gpt-oss from its published MXFP4 layout, against the weights as transformers widens them."""

import shutil

import numpy as np
import pytest

from abreast import LLM
from abreast.backends.cpu.weights.packing import packed_bytes
from abreast.core.errors import CheckpointError
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model

from support.cases.gpt_oss import write_mxfp4
from support.checkpoints import IDS, TOKENS, edit_tensors, logprobs, oracle_logprobs

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def widened(tmp_path_factory):
    return tmp_path_factory.mktemp("widened")


@pytest.fixture(scope="module")
def published(tmp_path_factory, widened):
    return write_mxfp4(tmp_path_factory.mktemp("mxfp4") / "model", widened)


@pytest.fixture(scope="module")
def expected(published, widened):
    return oracle_logprobs(widened, IDS)[:-1, :TOKENS]


def divergence(exact, other):
    """The median over tokens, since rounding tips a router now and then."""
    return np.median((np.exp(exact) * (exact - other)).sum(1) - np.exp(exact).sum(1) + np.exp(other).sum(1))


def test_torch_and_float32_give_the_dequantized_model(published, widened, expected):
    assert np.abs(logprobs(published, backend="torch") - expected).max() < 3e-4
    error = np.abs(logprobs(published, dtype="float32") - logprobs(widened, dtype="float32"))
    assert np.quantile(error, 0.95) < 3e-3 and np.median(error) < 1e-3


def test_the_default_is_close_and_has_the_same_bits_in_any_steps(published, expected):
    whole = logprobs(published)
    assert divergence(expected, whole) < 1e-3
    assert np.array_equal(logprobs(published, max_num_batched_tokens=23, num_threads=3), whole)


@pytest.mark.slow
def test_ranks_have_the_bits_of_one(published):
    assert np.array_equal(logprobs(published, tensor_parallel_size=3), logprobs(published))


def test_quantizing_at_load_takes_the_other_matrices_and_leaves_the_codes(published, expected):
    model = open_model(EngineConfig(str(published), quantization="int8"))
    dtypes = {it.name.split(".")[-2]: model.source.dtype(it) for it in model.program.weights() if it.is_matrix}
    assert (dtypes.pop("experts"), dtypes.pop("router"), set(dtypes.values())) == ("f4", "bf16", {"i8"})
    assert divergence(expected, logprobs(published, quantization="int8")) < 2e-2


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_the_experts_stay_at_four_bits(published, dtype):
    with LLM(published, device="cpu", dtype=dtype) as llm:
        executor = llm._engine.executor
        experts = [it for it in executor.program.weights() if it.expert is not None and it.is_matrix]
        size = sum(packed_bytes(it, executor.source) for it in experts)
    # Rows this short pad their scales.
    assert 8 * size / sum(len(it.rows) * it.columns for it in experts) <= 4.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it[f"{DOWN}_scales"][3, 5].fill_(255), f"{DOWN}_scales in .* holds NaN"),
        (lambda it: it.pop(f"{DOWN}_scales"), f"lack {DOWN}_scales"),
        (lambda it: it.update({f"{DOWN}_scales": it[f"{DOWN}_scales"][1:]}), r"_scales as u8 \[6, 96, 2\] where"),
    ],
)
def test_damage_is_named(published, tmp_path, change, message):
    shutil.copytree(published, folder := tmp_path / "model")
    edit_tensors(folder, lambda tensors: f"{DOWN}_scales" in tensors and change(tensors))
    with pytest.raises(CheckpointError, match=message):
        LLM(folder, device="cpu")
