"""What only the small Gemma 4 has: a table that is not held, and last layers that a prompt's rows skip."""

import os
import shutil

import numpy as np
import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.backends import base

from support.cases import CASES
from support.checkpoints import oracle_logprobs, random_ids, shards, write_config_only
from support.engines import bits
from support.gpus import on_gpu
from support.ranks import PARAMS, PROMPTS

GREEDY = SamplingParams(max_tokens=3, temperature=0, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return CASES["gemma4"].write(tmp_path_factory.mktemp("gemma"))


def results(folder, **options):
    with LLM(folder, device="cpu", **options) as llm:
        together = llm.generate(PROMPTS, PARAMS[-1:] + PARAMS[:-1])  # the longest prompt is not scored
        return [bits(output) for output in together + llm.generate([random_ids(60)], GREEDY)]


@pytest.fixture(scope="module")
def unskipped(gemma):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "narrowed", lambda step: None)
        return results(gemma)


def test_rows_without_logits_skip_the_last_layers_with_the_same_bits(gemma, unskipped, monkeypatch):
    narrowed, kept = base.narrowed, []

    def counted(step):
        if rest := narrowed(step):
            kept.append(len(rest.rows))
        return rest

    monkeypatch.setattr(base, "narrowed", counted)
    assert results(gemma) == results(gemma, max_num_batched_tokens=23, num_threads=3) == unskipped
    assert min(kept) == 0 and max(kept) > 1


@pytest.mark.slow
def test_ranks_skip_them_too(gemma, unskipped):
    assert results(gemma, tensor_parallel_size=3, max_num_batched_tokens=23) == unskipped


@pytest.mark.parametrize("path", ["plain", pytest.param("graphs", marks=pytest.mark.slow)])
def test_torch_skips_them_and_decodes_as_transformers_does(gemma, path, request):
    prompts, small = [random_ids(19, 1), random_ids(4, 2)], {"max_num_batched_tokens": 13, "max_num_seqs": 2}
    if path == "graphs":
        llm = on_gpu(gemma, request.getfixturevalue("gpu"), **small)
        assert llm._engine.executor._graphs.replays
    else:
        llm = LLM(gemma, device="cpu", backend="torch", **small)
    with llm:
        for prompt, output in zip(prompts, llm.generate(prompts, GREEDY), strict=True):
            reply = output.outputs[0]
            expected = oracle_logprobs(gemma, prompt + list(reply.token_ids))[len(prompt) - 1 : -1]
            got = [each[token].logprob for token, each in zip(reply.token_ids, reply.logprobs, strict=True)]
            assert np.abs(got - expected[range(3), reply.token_ids]).max() < 3e-4


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_the_table_of_the_layers_is_not_held(gemma, backend):
    def planned(rows):
        overrides = {"vocab_size_per_layer_input": rows}
        with LLM(gemma, device="cpu", backend=backend, load_format="dummy", hf_overrides=overrides) as llm:
            assert len(llm.generate([[1, 2]], GREEDY)[0].outputs[0].token_ids) == 3
            return llm._engine.executor.footprint.weights

    assert planned(2**30) == planned(320)


def test_a_checkpoint_that_changes_while_it_runs_is_an_error(gemma, tmp_path):
    folder = shutil.copytree(gemma, tmp_path / "model")
    with LLM(folder, device="cpu") as llm:
        for path in shards(folder):
            os.truncate(path, 100)
        with pytest.raises(AbreastError, match="has changed since the model was opened"):
            llm.generate([[1, 2]], GREEDY)


@pytest.mark.slow
def test_the_self_test_passes_with_the_published_heads(tmp_path):
    """Their unscaled scores are far larger than any other family's."""
    small = {"hidden_size_per_layer_input": 0, "head_dim": 256, "global_head_dim": 512}
    with LLM(write_config_only(tmp_path, model_type="gemma4_text", **small), backend="cpu", load_format="dummy") as llm:
        assert len(llm.generate([[1, 2]], GREEDY)[0].outputs[0].token_ids) == 3
