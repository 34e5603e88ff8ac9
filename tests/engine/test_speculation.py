"""Drafts change how many steps a reply takes, and nothing else."""

import random

import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.core.step import NOT_FINITE
from abreast.options.speculation import Speculation
from abreast.scheduler.ngram import NgramMatcher, NgramProposer
from abreast.scheduler.sequence import Sequence
from abreast.text.guide import Guide

from support.engines import Replayer, assert_idle, bits

FEW = [97, 98, 99]
"""A reply of so few tokens repeats itself often, and so has right drafts and wrong ones."""
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "allowed_token_ids": FEW, "logprobs": 2, "prompt_logprobs": 0},
    {"seed": 1, "allowed_token_ids": FEW, "logprobs": 0, "n": 3},
    {"seed": 2, "allowed_token_ids": FEW, "frequency_penalty": 0.3, "repetition_penalty": 1.2, "top_p": 0.9},
    {"seed": 3, "allowed_token_ids": FEW, "stop": ["cabb", "aaaaaa"], "min_tokens": 20, "bad_words": ["ccc"]},
    {"seed": 4, "allowed_token_ids": [97, 98], "stop_token_ids": [98], "min_tokens": 37},
]


@pytest.fixture(scope="module")
def plain(tiny):
    with LLM(tiny, device="cpu", speculative_config=False) as loaded:
        yield loaded


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(NgramMatcher, "chance", lambda matcher, ahead: float(matcher._run > 0 and ahead < 6))
    monkeypatch.setattr(NgramProposer, "committed", lambda *_: None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 12},
        {"max_model_len": 128, "kv_cache_memory_bytes": 70_000},
        pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_bits_are_those_of_plain_decoding(tiny, plain, eager, options):
    rng = random.Random(0)
    prompts = [rng.choices(FEW, k=rng.randint(1, 40)) for _ in SETTINGS]
    params = [SamplingParams(max_tokens=rng.randint(60, 80), **each) for each in SETTINGS]
    expected = [bits(output) for output in plain.generate(prompts, params)]
    with LLM(tiny, device="cpu", **options) as llm:
        assert [bits(output) for output in llm.generate(prompts, params)] == expected
        assert [bits(llm.generate([it], own)[0]) for it, own in zip(prompts, params, strict=True)] == expected
        longer = prompts[1] + expected[1][1][0][0]  # over pages that drafts were written to
        assert bits(llm.generate([longer], params[1])[0])[0] == bits(plain.generate([longer], params[1])[0])[0]
        scheduler = llm._engine.scheduler
        assert 50 < scheduler.accepted < scheduler.drafted
        assert_idle(llm)
    assert plain._engine.scheduler.drafted == 0


def test_a_reply_may_fill_the_context(tiny, eager):
    with LLM(tiny, device="cpu", max_model_len=48) as llm:
        (reply,) = llm.generate("aaa", SamplingParams(max_tokens=None, allowed_token_ids=[97]))[0].outputs
        assert reply.text == "a" * 44 and llm._engine.scheduler.accepted > 30


def test_a_stop_in_the_middle_of_a_draft_drops_the_rest(llm, plain, eager):
    for length in range(20, 27):  # so that it falls on each place in a draft
        params = SamplingParams(max_tokens=60, min_tokens=length, stop="a", allowed_token_ids=[97], logprobs=1)
        output = llm.generate("aaa", params)[0]
        assert bits(output) == bits(plain.generate("aaa", params)[0]) and len(output.outputs[0].token_ids) == length + 1
    assert_idle(llm)


def test_a_draft_that_overflows_does_not_fail_its_request(llm, eager, monkeypatch):
    executor = llm._engine.executor

    def run(step, run=executor.run):
        picked = run(step)
        if len(step.picks) > 1:
            picked.words[0] = NOT_FINITE
        return picked

    monkeypatch.setattr(executor, "run", run)
    assert llm.generate("aaa", SamplingParams(max_tokens=30, allowed_token_ids=[97]))[0].outputs[0].text == "a" * 30
    assert_idle(llm)


def drafts(proposer, prompt, reply, sequences=1):
    """The steps that a reply takes, and the rows drafted in vain."""
    sequence, others, steps, wasted = Sequence(prompt, None), [Sequence([0], None)] * (sequences - 1), 0, 0
    sequence.draft_limit = len(prompt) + len(reply) - 1
    while left := reply[len(sequence.tokens) - len(prompt) :]:
        draft = proposer.propose([sequence, *others])[0]
        right = next((at for at, token in enumerate(draft) if token != left[at]), len(draft))
        sequence.tokens.extend(left[: right + 1])
        steps, wasted = steps + 1, wasted + len(draft) - right
    return steps, wasted


def test_it_drafts_for_a_copy_and_backs_off_where_that_does_not_pay():
    rng, now = random.Random(0), [0.0]
    proposer, text = NgramProposer(Speculation(), clock=lambda: now[0]), rng.choices(range(1 << 20), k=400)
    assert drafts(proposer, text, text)[0] < 60
    assert drafts(proposer, text, text, sequences=17) == (400, 0)
    assert drafts(proposer, rng.choices(range(12), k=400), rng.choices(range(12), k=400))[1] < 30
    for drafted in [0] + [4] * 100:  # a machine on which each row costs a whole step
        proposer.propose([Sequence([0], None)])
        now[0] += 1 + drafted
        proposer.committed(1, drafted)
    assert drafts(proposer, text, text) == (400, 0)


def test_vllms_settings(tiny, capsys):
    given = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1, "disable_by_batch_size": 4}
    with LLM(tiny, device="cpu", speculative_config=given) as llm:
        assert llm._engine.scheduler.proposer.settings == Speculation(2, 1, 1)
    assert "disable_by_batch_size in speculative_config has no effect" in capsys.readouterr().err
    with pytest.raises(AbreastError, match="num_speculative_tokens must be"):
        LLM(tiny, speculative_config={"num_speculative_tokens": 0})


@pytest.fixture
def fast_guides(monkeypatch):
    monkeypatch.setattr(Guide, "is_slow", False)


@pytest.mark.parametrize("n", [1, 20])
def test_forced_tokens_share_a_step(llm, plain, fast_guides, n):
    wanted = {"choice": [f"{side}: the one and only way to go on." for side in ("left", "right")]}
    params, scheduler = (
        SamplingParams(n=n, seed=0, max_tokens=60, logprobs=1, structured_outputs=wanted),
        llm._engine.scheduler,
    )
    steps = scheduler._steps
    assert bits(llm.generate("x", params)[0]) == bits(plain.generate("x", params)[0])
    assert scheduler._steps - steps <= (5 if n == 1 else 20)


def test_a_forced_token_that_is_banned_fails_as_without_drafts(llm, plain, fast_guides):
    params = SamplingParams(max_tokens=20, structured_outputs={"choice": ["abcdefg"]}, bad_words=["de"])
    for each in (llm, plain):
        with pytest.raises(AbreastError, match="Every token is banned"):
            each.generate("x", params)
    assert_idle(llm)


@pytest.mark.parametrize("grammar", [None, {"regex": "([ab]{3}, or so; ){4}"}])
@pytest.mark.parametrize("opened", ["<think>", ""])
def test_drafts_under_a_thinking_budget_and_a_grammar(llm, plain, fast_guides, monkeypatch, grammar, opened):
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}<eot>{% endfor %}a:" + opened
    bias = dict.fromkeys(b"<think>/ab", 8)
    params = [
        SamplingParams(
            max_tokens=70,
            seed=budget,
            logprobs=1,
            thinking_token_budget=budget,
            structured_outputs=grammar,
            logit_bias=bias,
        )
        for budget in (0, 3, 17)
    ]
    chats, scheduler = [[{"role": "user", "content": "x"}]] * 3, llm._engine.scheduler
    outputs, accepted = plain.chat(chats, params, chat_template=template), scheduler.accepted
    assert not opened or all("</think>" in it.outputs[0].text for it in outputs)
    monkeypatch.setattr(scheduler, "proposer", Replayer(outputs, random.Random(0)))
    assert list(map(bits, llm.chat(chats, params, chat_template=template))) == list(map(bits, outputs))
    assert scheduler.accepted > accepted + 20


def test_a_grammar_that_becomes_slow_within_a_draft(llm, plain, monkeypatch):
    rng, params = (
        random.Random(0),
        SamplingParams(n=4, seed=0, max_tokens=80, structured_outputs={"regex": "([ab]xyz){9}"}),
    )
    expected = bits(plain.generate("x", params)[0])
    monkeypatch.setattr(Guide, "is_slow", property(lambda _: rng.random() < 0.3))
    assert bits(llm.generate("x", params)[0]) == expected
    assert_idle(llm)
