"""Planning a step while the one before it runs changes no result."""

import importlib.util
import random

import numpy as np
import pytest

from abreast import BeamSearchParams, SamplingParams, StructuredOutputsParams
from abreast.backends.cuda.executor import GpuExecutor
from abreast.backends.cuda.self_test import SelfTest
from abreast.core.feed import NONE
from abreast.scheduler import overlap

from support.cases import CASES
from support.checkpoints import oracle_logprobs, random_ids, write_checkpoint
from support.engines import Replayer, assert_idle
from support.gpus import on_gpu

FEW = {"allowed_token_ids": [97, 98, 99, 100], "max_tokens": 9, "logprobs": 0, "seed": 3}
GRAMMAR = StructuredOutputsParams(regex="[a-f]{3}") if importlib.util.find_spec("llguidance") else None
"""`make gpu-check` runs this file on machines that lack the package."""
PARAMS = [
    SamplingParams(repetition_penalty=1.7, frequency_penalty=0.7, presence_penalty=-0.3, **FEW),
    SamplingParams(frequency_penalty=2, logit_bias={98: 3}, min_tokens=4, stop_token_ids=[98], **FEW),
    SamplingParams(bad_words=["ab", "cc"], **FEW | {"max_tokens": 4}),
    SamplingParams(structured_outputs=GRAMMAR, logprobs=0, seed=1),
    SamplingParams(n=2, temperature=0.8, top_k=5, max_tokens=4, logprobs=0, seed=2),
]
PROMPTS = [[97, 99, *random_ids(index, index)] for index in range(len(PARAMS))]


@pytest.fixture
def start(tmp_path, gpu, monkeypatch):
    """With only these kernels, and no self-test: under the interpreter, each costs time."""

    def started(kernels, folder=None, **options):
        monkeypatch.setattr(SelfTest, "choose", lambda *_: {"sampling", *kernels})
        monkeypatch.setattr(GpuExecutor, "_run_worst_step", lambda *_: None)
        return on_gpu(folder or write_checkpoint(tmp_path, num_hidden_layers=1), gpu, **options)

    return started


def replies(llm):
    outputs = [each for output in llm.generate(PROMPTS, PARAMS) for each in output.outputs]
    beams = llm.beam_search([PROMPTS[1]], BeamSearchParams(2, 2))[0].sequences
    tokens = [(each.token_ids, each.finish_reason) for each in outputs] + [beam.tokens for beam in beams]
    return tokens, [each.cumulative_logprob for each in outputs]


def test_fed_tokens_and_kept_penalties_give_the_replies_of_one_step_at_a_time(start, monkeypatch):
    monkeypatch.setattr(overlap, "_FED_FOR_EACH_LEFT_OUT", 0)  # so that it plans ahead in spite of the grammar
    with start((), max_num_seqs=6) as llm:
        engine, steps, submit = llm._engine, [], llm._engine.executor.submit
        monkeypatch.setattr(engine.executor, "submit", lambda step: (steps.append(step), submit(step))[1])
        tokens, logprobs = replies(llm)
        assert_idle(llm)
        feeds = np.concatenate([step.feeds for step in steps if hasattr(step, "feeds")])
        assert (feeds["source"] != NONE).sum() >= 8 + 5 + 3 and tokens[1][1] == "stop"
        assert (feeds["first_count"] != NONE).sum() == 3  # once each, and again where min_tokens ends

        engine.scheduler.overlap, engine.executor.depth = overlap.Overlap(), 1
        plain_tokens, plain_logprobs = replies(llm)
    assert tokens == plain_tokens and np.allclose(logprobs, plain_logprobs, atol=1e-4)


def test_a_wrong_feeding_kernel_gives_way(start, monkeypatch, capsys):
    from abreast.backends.cuda.kernels import feed

    def uncounted(words, results, feeds, at, rows, run=feed.run):
        words[at.feeds + 4] = 0
        run(words, results, feeds, at, rows)

    monkeypatch.setattr(feed, "run", uncounted)
    with start(()) as llm:
        assert llm._engine.executor.depth == 1 and len(llm.generate(PROMPTS[:1], PARAMS[0])[0].outputs[0].text) == 9
    assert "wrong penalties" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_prompts_and_drafts_in_graphs_follow_transformers(start, tmp_path, monkeypatch, family):
    folder, params = CASES[family].write(tmp_path), SamplingParams(max_tokens=4, logprobs=0, seed=1, ignore_eos=True)
    prompts = [random_ids(2), random_ids(15, 1)]
    with start(("attention", "conv", "scan"), folder, max_num_batched_tokens=9, enable_prefix_caching=False) as llm:
        engine, rows, replay = llm._engine, [], llm._engine.executor._graphs.replay_body
        monkeypatch.setattr(engine.executor._graphs, "replay_body", lambda size: (rows.append(size), replay(size)))
        results = llm.generate(prompts, params)
        assert rows == [9, 9]
        engine.scheduler.proposer = Replayer(results, random.Random(5))
        results += llm.generate(prompts[:1], params)
        assert engine.scheduler.accepted and len(rows) > 3
    for result in results:
        prompt, reply = result.prompt_token_ids, result.outputs[0]
        expected = oracle_logprobs(folder, prompt + reply.token_ids)[len(prompt) - 1 : -1]
        assert abs(expected[range(4), reply.token_ids].sum() - reply.cumulative_logprob) < 3e-4
