"""LLM.score: what each string gives alone, with each token computed once."""

import random

import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.core.errors import ContextOverflow

from support.checkpoints import BOS, oracle_logprobs, random_ids
from support.engines import assert_idle


def alone(llm, ids):
    llm.reset_prefix_cache()
    (output,) = llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return [entry[token].logprob for token, entry in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]


def test_the_values_are_those_of_transformers(llm, tiny):
    (score,) = llm.score("The sky is", [" blue"])
    assert score.token_ids == [BOS, *b"The sky is blue"]
    rows = oracle_logprobs(tiny, score.token_ids, half_cache=True)[-6:-1]
    assert score.logprobs == pytest.approx(rows[range(5), list(b" blue")], abs=2e-3)
    assert score.logprob == pytest.approx(sum(score.logprobs)) and not score.is_greedy


def test_a_greedy_continuation_is_called_so(llm):
    context = random_ids(20)
    reply = llm.generate([context], SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].token_ids
    scores = llm.score(context, [reply, [*reply[:3], (reply[3] + 1) % 256]])
    assert [score.is_greedy for score in scores] == [True, False]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_prefix_caching": False},
        {"max_num_seqs": 2, "max_num_batched_tokens": 7},
        {"max_model_len": 128, "kv_cache_memory_bytes": 55_000},
    ],
)
def test_each_string_has_the_bits_that_it_has_alone(llm, tiny, options):
    rng, shots = random.Random(0), random_ids(48)

    def tokens(most):
        return [rng.randrange(2) for _ in range(rng.randint(1, most))]  # so that they often begin alike

    with LLM(tiny, device="cpu", **options) as shared:
        for whole in (False, True, False, True):
            contexts = [shots[: rng.choice([1, 16, 33, 48])] + tokens(20) for _ in range(12)]
            endings = [[[0] * rng.choice([0, 18]) + tokens(20) for _ in range(rng.randint(1, 5))] for _ in contexts]
            results = shared.score(contexts, endings, include_context=whole)
            for context, each, scores in zip(contexts, endings, results, strict=True):
                for ending, score in zip(each, scores, strict=True):
                    assert score.logprobs == alone(llm, context + ending)[0 if whole else len(context) - 1 :]
        assert_idle(shared)


@pytest.mark.parametrize("whole", [False, True])
def test_shots_and_question_are_computed_once(llm, monkeypatch, whole):
    executor, counts = llm._engine.executor, []
    monkeypatch.setattr(executor, "run", lambda step, run=executor.run: counts.append(len(step.tokens)) or run(step))
    llm.reset_prefix_cache()
    shots = random_ids(640)
    llm.score(
        [shots + random_ids(50, seed) for seed in range(1, 11)], [[[1], [2], [3], [4]]] * 10, include_context=whole
    )
    assert sum(counts) < 640 + 10 * (50 + 16 + 8)  # alone, they are 27,640


def test_an_empty_continuation_or_context_is_scored(llm):
    assert llm.score("abc", ["", "d"])[0].logprobs == []
    assert llm.score("", ["abc"])[0].logprobs == alone(llm, [BOS, *b"abc"])
    assert llm.score([], []) == []


@pytest.mark.parametrize(
    ("context", "continuations", "message"),
    [
        ("a", "b", "list of strings"),
        ("a", [], "list of strings"),
        ("a", [[1]], "list of strings"),
        ([1], ["a"], "list of token lists"),
        (None, ["a"], "A context must be"),
        (["a", "b"], [["c"]], "an entry for each"),
        (["a", "b"], [["c"], ["d" * 2000]], "Context 1: .*context of 1024"),
        ([1], [[999]], "outside the vocabulary"),
    ],
)
def test_bad_input_is_refused(llm, context, continuations, message):
    with pytest.raises(AbreastError, match=message):
        llm.score(context, continuations)
    assert_idle(llm)


def test_one_of_several_contexts_that_is_too_long_is_a_context_overflow(llm):
    with pytest.raises(ContextOverflow, match="Context 1: "):
        llm.score(["a", "b"], [["c"], ["d" * 2000]])
