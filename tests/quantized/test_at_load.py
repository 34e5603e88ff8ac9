"""Quantizing a 16-bit checkpoint as it loads."""

import numpy as np
import pytest
import torch

from abreast import LLM
from abreast.checkpoint.quantized.at_load import quantize
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model

from support.checkpoints import TOKENS, edit_tensors, oracle_logprobs, own_logprobs, random_ids, write_checkpoint
from support.engines import bits
from support.ranks import PARAMS, PROMPTS

STEPS = {"i8": 1, "i4": 1 / 16}


def restored(codes, scales, zeros, step):
    scales, zeros = (np.repeat(each, 64, 1)[:, : codes.shape[1]] for each in (scales, zeros))
    return (codes - zeros.astype(np.float32) * np.float32(step)) * scales


@pytest.mark.parametrize(("dtype", "most"), [("i8", 0.006), ("i4", 0.09)])
def test_the_error_is_small_whatever_the_group_holds_and_whatever_lies_beside_it(dtype, most):
    values = np.random.default_rng(0).standard_normal((64, 200)).astype(np.float32)
    values[0], values[1], values[2], values[3] = 0, 3, -np.abs(values[2]), values[3] * 1e-20
    values[4, 7] = 6e4
    parts = quantize(values, dtype)
    error = restored(*parts, STEPS[dtype]) - values
    assert parts[0].max() < 2 ** int(dtype[1]) and error[5:].std() < most
    assert (np.abs(error).max(1) <= 2 * most * np.abs(values).max(1)).all()
    for row in range(8):
        alone = quantize(values[row : row + 1, :64], dtype)
        assert all(np.array_equal(one[0], whole[row, : one.shape[1]]) for one, whole in zip(alone, parts, strict=True))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("name", ["AutoInt8", "int4"])
def test_both_backends_match_the_dequantized_model_in_transformers(tmp_path, family, name):
    folder, ids = write_checkpoint(tmp_path, family, torch.float32, tie_word_embeddings=True), random_ids(60)
    results = []
    for backend in ("cpu", "torch"):
        with LLM(folder, device="cpu", backend=backend, quantization=name, dtype="float32") as llm:
            results.append(own_logprobs(llm, ids))
    model, plain = open_model(EngineConfig(str(folder), quantization=name)), oracle_logprobs(folder, ids)[:-1, :TOKENS]
    weights = {weight.name: weight for weight in model.program.weights()}

    def dequantize(tensors):
        for key, tensor in tensors.items():
            if (dtype := model.source.dtype(weights[key])) in STEPS:
                matrix = tensor.T if weights[key].transposed else tensor
                matrix[:] = torch.from_numpy(restored(*quantize(matrix.numpy(), dtype), STEPS[dtype]))

    edit_tensors(folder, dequantize)
    expected, with_halves = (oracle_logprobs(folder, ids, half)[:-1, :TOKENS] for half in (False, True))
    assert np.abs(results[0] - with_halves).max() < 1e-2 and np.abs(results[1] - expected).max() < 1e-4
    assert np.abs(plain - expected).max() > 2e-2


@pytest.mark.parametrize(("family", "name"), [("llama", "int4"), ("mixtral", "int8")])
def test_the_same_bits_alone_and_batched_on_ranks(tmp_path, family, name):
    folder = write_checkpoint(tmp_path, family, intermediate_size=5 * 64)
    with LLM(folder, device="cpu", quantization=name) as llm:
        alone = [bits(llm.generate(*pair)[0]) for pair in zip(PROMPTS, PARAMS, strict=True)]
    for size in (2, 3, 4):
        with LLM(folder, device="cpu", quantization=name, tensor_parallel_size=size) as llm:
            assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == alone


@pytest.mark.parametrize(("theirs", "ours"), [("AbsMax", "int8"), ("Int4", "int4"), ("AutoInt4", "int4")])
def test_zhilights_names(theirs, ours):
    assert EngineConfig("model", quantization=theirs).quantization == ours
