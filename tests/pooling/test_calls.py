"""The arguments, results and refusals of embed and rerank."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from abreast import LLM, AsyncLLM, PoolingParams
from abreast.engine.pooling import prepare_embeddings
from abreast.scheduler.sequence import Flow
from abreast.system.reservations import CURRENT, Account

from support.encoders import POSITIONS, TEXTS, embedded, scored, write_cross_encoder
from support.processes import abreast


def test_every_form_of_an_input(embedder):
    (output,) = embedder.embed("ab")
    ids = output.prompt_token_ids
    assert (len(ids), output.outputs.hidden_size, output.finished) == (4, 72, True)
    for form in (ids, [ids], np.array([ids]), {"prompt": "ab"}, [{"prompt_token_ids": ids}], iter(["ab"])):
        assert [it.outputs for it in embedder.embed(form)] == [output.outputs]
    assert embedder.embed([]) == []
    assert (
        embedder.embed("ab", pooling_params=PoolingParams(dimensions=5))[0].outputs.embedding
        == output.outputs.embedding[:5]
    )


def test_truncation_keeps_the_start_and_the_special_tokens(embedder):
    short, longer = embedder.embed(["ab", "abcd"])
    cut = embedder.embed(["abcd", longer.prompt_token_ids, "ab " * 1_000_000], truncate_prompt_tokens=4)
    assert [(it.prompt_token_ids, it.outputs) for it in cut] == [(short.prompt_token_ids, short.outputs)] * 3


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["a", "a" * (POSITIONS - 1)], {}, "Input 1: The input has 71 tokens.*truncate_prompt_tokens"),
        ([[5] * (POSITIONS + 1)], {}, "has 71 tokens"),
        ("a " * 1_000_000, {}, "2000000 characters"),
        (["a", "\ud83d"], {}, "Input 1: The text holds half a character"),
        (["a", None], {}, "Input 1: An input must be a string"),
        ([[]], {}, "must be a string or a list of token ids"),
        ([[0, 5000]], {}, "outside the vocabulary"),
        ([[0, -1]], {}, "outside the vocabulary"),
        ([[0, 1.5]], {}, "whole numbers"),
        ("a", {"dimensions": 73}, "dimensions must be a whole number from 1 to 72"),
        ("a", {"truncate_prompt_tokens": 2}, "no room for text"),
        ("a", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be"),
        ("a", {"prompt_name": "query"}, "no prompt named 'query'. It has none"),
        ("a", {"pooling_params": 3}, "one PoolingParams"),
    ],
    ids=range(14),
)
def test_bad_input_is_refused_before_any_runs(embedder, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        embedder.embed(inputs, **options)
    assert not embedder._engine.busy


def test_rerank_sorts_the_scores(reranker):
    scores = scored(reranker, [("where", it) for it in TEXTS])
    assert [it.outputs.score for it in reranker.score("where", TEXTS)] == scores.tolist()
    ranked = reranker.rerank("where", TEXTS, top_n=4)
    assert [(it.index, it.document, it.score) for it in ranked] == [
        (i, TEXTS[i], scores[i]) for i in np.argsort(-scores)[:4]
    ]
    assert reranker.rerank("ere", TEXTS, top_n=4, instruction="wh") == ranked and reranker.rerank("where", []) == []
    for arguments, message in ((("a", ["b", 3]), "Input 1: A query and a"), (("a", ["b" * 67]), "has 71 tokens")):
        with pytest.raises(ValueError, match=message):
            reranker.rerank(*arguments)
    with pytest.raises(ValueError, match="2 queries and 3 documents"):
        reranker.score(["a", "b"], ["c", "d", "e"])


def test_a_model_refuses_the_tasks_of_others(llm, embedder, reranker):
    calls = {
        "generate": [lambda it: it.generate("a"), lambda it: it.chat([{"role": "user", "content": "a"}])],
        "embed": [lambda it: it.embed("a")],
        "rerank": [lambda it: it.rerank("a", ["b"])],
    }
    for model in (llm, embedder, reranker):
        for task in calls.keys() - {model._engine.model.task}:
            for call in calls[task]:
                with pytest.raises(ValueError, match=f"and cannot {task}. Use "):
                    call(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "tensor_parallel_size does not work with an encoder"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size does not work"),
        ({"enable_lora": True}, "LoRA adapters work only with models that generate"),
        ({"task": "generate"}, "cannot generate"),
        ({"task": "rerank"}, "describes no reranker"),
    ],
)
def test_options_that_cannot_work_are_refused(bert, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(bert, **options)


def test_a_classifier_of_several_labels_is_no_reranker(tmp_path):
    with pytest.raises(ValueError, match="3 labels"):
        LLM(write_cross_encoder(tmp_path, num_labels=3))
    with LLM(tmp_path, device="cpu", task="embed") as llm:
        assert embedded(llm, "a").shape == (1, 72)


def test_a_short_call_waits_for_no_long_one_and_an_abort_leaves_nothing(embedder):
    engine, flow = embedder._engine, Flow()
    for request in (many := prepare_embeddings(engine, ["a" * 60] * 100)):
        engine.submit(request, flow)
    embedder.embed("b")
    assert 0 < sum(it.finished for it in many) < 10
    for request in many:
        engine.abort(request)
    engine.step()
    assert not (engine.busy or engine.scheduler.running or engine.scheduler.waiting) and many[-1].pooled is None


def test_requests_reserve_their_tokens_and_vectors(embedder):
    class Counting(Account):
        held = 0

        def reserve(self, size):
            self.held += size

        def release(self, size):
            self.held -= size

    previous = CURRENT.set(counting := Counting())
    prepare_embeddings(embedder._engine, ["a" * 60] * 10)
    CURRENT.reset(previous)
    assert counting.held >= 10 * 4 * (62 + 72)


def test_the_async_twins(bert, cross_encoder, embedder, reranker):
    async def main():
        async with AsyncLLM(bert, device="cpu") as one, AsyncLLM(cross_encoder, device="cpu") as other:
            return await asyncio.gather(other.rerank("where", TEXTS), one.embed([]), *map(one.embed, TEXTS))

    ranked, nothing, *each = asyncio.run(main())
    assert (ranked, nothing) == (reranker.rerank("where", TEXTS), [])
    assert_array_equal([it.outputs.embedding for (it,) in each], embedded(embedder, TEXTS))


@pytest.mark.slow
def test_commands_say_what_the_model_is_for(bert, tmp_path):
    (questions := tmp_path / "own.csv").write_text("question,answer\na,b\n")
    for command in (["chat", bert], ["generate", bert, "-p", "a"], ["eval", "--models", bert, "--datasets", questions]):
        done = abreast(*command)
        assert done.returncode and "makes embeddings, and cannot generate" in done.stderr
    assert "It makes embeddings" in abreast("doctor", bert).stdout
