"""BERT and RoBERTa against transformers, and their bits in any batch."""

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose, assert_array_equal

from abreast import LLM

from support.checkpoints import edit_json, edit_tensors
from support.encoders import (
    POSITIONS,
    TEXTS,
    embedded,
    oracle_logits,
    oracle_states,
    oracle_tokens,
    scored,
    sigmoid,
    write_cross_encoder,
    write_encoder,
    write_modules,
)
from support.gpus import on_gpu

BACKENDS = pytest.mark.parametrize("backend", ["cpu", "torch"])
PAIRS = [("where", it) for it in TEXTS] + [("", "only this")]


def means(folder, texts, limit=None):
    return np.array([it.mean(0) for it in oracle_states(folder, texts, limit)])


@BACKENDS
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "roberta"])
def test_a_plain_encoder_gives_the_mean_of_its_states(tmp_path, family, backend):
    write_encoder(tmp_path, family, transformers.AutoModelForMaskedLM)
    texts, longest = [*TEXTS, "z" * 90], POSITIONS - (0 if family == "bert" else 2)
    with LLM(tmp_path, device="cpu", backend=backend, dtype="float32") as llm:
        assert_allclose(embedded(llm, texts, truncate_prompt_tokens=-1), means(tmp_path, texts, longest), atol=1e-5)
        engine = llm._engine
        assert (engine.model.task, engine.model.embedding_size, engine.plan.limits.context) == ("embed", 72, longest)
        assert not any(engine.plan.cache)
        engine.run_worst_step()


@BACKENDS
@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_cross_encoder_gives_the_sigmoid_of_its_logit(tmp_path, family, backend):
    write_cross_encoder(tmp_path, family)
    with LLM(tmp_path, device="cpu", backend=backend) as llm:
        assert_allclose(scored(llm, PAIRS), sigmoid(oracle_logits(tmp_path, PAIRS)), atol=1e-5)
        llm._engine.run_worst_step()


@BACKENDS
def test_every_pooling_mode_with_and_without_the_prompt(copy, backend):
    modes = ["lasttoken", "cls", "weightedmean", "max", "mean", "mean_sqrt_len_tokens"]
    write_modules(copy, ("Pooling", {"pooling_mode": modes, "include_prompt": False}), model={"prompts": {"q": "ask "}})
    with LLM(copy, device="cpu", backend=backend, dtype="float32") as llm:
        for name, prompt, skipped in ((None, "", 0), ("q", "ask ", 4)):
            states = oracle_states(copy, [prompt + it for it in TEXTS])
            for got, whole in zip(embedded(llm, TEXTS, prompt_name=name), states, strict=True):
                x, weights = whole[skipped:], np.arange(1, len(whole) + 1)[skipped:]
                parts = x[-1], x[0], np.average(x, 0, weights), x.max(0), x.mean(0), x.sum(0) / len(x) ** 0.5
                assert_allclose(got, np.concatenate(parts), atol=2e-5)


@pytest.mark.parametrize(("options", "tolerance"), [({}, 2e-3), ({"quantization": "int8"}, 0.1)])
def test_an_embedding_has_the_same_bits_in_any_batch(bert, options, tolerance):
    with LLM(bert, device="cpu", num_threads=1, **options) as llm:
        alone = np.concatenate([embedded(llm, it) for it in TEXTS])
    assert 1e-5 < np.abs(alone - means(bert, TEXTS)).max() < tolerance
    order = np.random.default_rng(0).integers(0, len(TEXTS), 200)
    for more in ({"num_threads": 4}, {"num_threads": 2, "max_num_batched_tokens": 8, "max_num_seqs": 3}):
        with LLM(bert, device="cpu", **options, **more) as llm:
            assert_array_equal(embedded(llm, [TEXTS[it] for it in order]), alone[order])


def test_a_score_has_the_same_bits_in_any_batch(reranker):
    assert_array_equal(scored(reranker, PAIRS * 20), [scored(reranker, [pair])[0] for pair in PAIRS] * 20)


def test_a_pair_is_cut_as_transformers_cuts_it(cross_encoder, reranker):
    pairs = [("q" * first, "d" * second) for first in (0, 3, 6, 7, 8, 20) for second in (1, 6, 7, 8, 20)]
    for limit in (16, 17):
        outputs = reranker.score(*map(list, zip(*pairs, strict=True)), truncate_prompt_tokens=limit)
        expected = [oracle_tokens(cross_encoder, *pair, limit=limit).input_ids[0].tolist() for pair in pairs]
        assert [it.prompt_token_ids for it in outputs] == expected
    assert_allclose([it.outputs.score for it in outputs], sigmoid(oracle_logits(cross_encoder, pairs, 17)), atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_weights_that_stream_from_disk_give_the_same_bits(tmp_path, keep, family):
    pairs, results = [*PAIRS, ("a" * 14, "b" * 14)], []  # RoBERTa's last position is in the second unit of its table
    write_cross_encoder(tmp_path, family)
    for share in (1.0, 0.0):
        keep(share)
        with LLM(tmp_path, device="cpu", max_num_seqs=1) as llm:
            assert bool(llm._engine.executor._weights.stream) == (share == 0)
            results.append(scored(llm, pairs[::-1]))
    assert_array_equal(*results)


def test_the_names_of_the_first_berts(copy, embedder):
    def rename(tensors):
        for name in list(tensors):
            old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
            tensors[f"bert.{old}"] = tensors.pop(name)

    edit_tensors(copy, rename)
    with LLM(copy, device="cpu") as llm:
        assert_array_equal(embedded(llm, TEXTS), embedded(embedder, TEXTS))


def test_an_overflow_is_an_error(copy):
    edit_tensors(copy, lambda tensors: tensors["embeddings.word_embeddings.weight"][4].mul_(1e30))
    with LLM(copy, device="cpu") as llm, pytest.raises(Exception, match=r"1 of 2 prompts failed.*overflowed") as caught:
        llm.embed(["b", "a"])
    assert [it.outputs.hidden_size for it in caught.value.outputs] == [72, 0]


@pytest.mark.parametrize("setting", [{"position_embedding_type": "relative_key"}, {"is_decoder": True}])
def test_other_maths_are_refused_by_name(copy, setting):
    edit_json(copy / "config.json", **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        LLM(copy)


@pytest.mark.slow
def test_on_the_path_of_a_gpu(bert, cross_encoder, gpu):
    with on_gpu(bert, gpu, max_model_len=16) as llm:
        assert_allclose(embedded(llm, TEXTS[:3], truncate_prompt_tokens=-1), means(bert, TEXTS[:3], 16), atol=1e-4)
    with on_gpu(cross_encoder, gpu, max_model_len=16) as llm:
        assert_allclose(scored(llm, PAIRS[:1]), sigmoid(oracle_logits(cross_encoder, PAIRS[:1])), atol=1e-4)


@pytest.mark.slow
def test_replicas_give_the_same_bits(cross_encoder, reranker):
    with LLM(cross_encoder, device="cpu", data_parallel_size=2) as llm:
        assert_array_equal(scored(llm, PAIRS * 9), scored(reranker, PAIRS * 9))
        llm._engine.run_worst_step()
