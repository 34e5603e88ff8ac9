"""Sampling parameters, end to end."""

import numpy as np
import pytest
import torch
import transformers

from abreast import LLM, SamplingParams

from support.checkpoints import BOS, END_OF_TURN, EOS, ROWS, TOKENS, edit_json, oracle_logprobs, random_ids
from support.engines import script

PROMPT = random_ids(20)


def reply(llm, prompt=PROMPT, **settings):
    return llm.generate([prompt], SamplingParams(**settings))[0].outputs[0]


@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_greedy_with_a_repetition_penalty_equals_transformers(llm, tiny, penalty):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    options = {"repetition_penalty": penalty, "suppress_tokens": list(range(TOKENS, ROWS)), "min_new_tokens": 30}
    expected = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=30, **options)[0, 20:]
    assert (
        reply(llm, temperature=0, max_tokens=30, min_tokens=30, repetition_penalty=penalty).token_ids
        == expected.tolist()
    )


def test_presence_and_frequency_count_the_reply_alone(llm, tiny):
    bias = {PROMPT[0]: 6, 7: 5}
    settings = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": bias, "ignore_eos": True}
    tokens = reply(llm, temperature=0, max_tokens=40, **settings).token_ids
    rows = oracle_logprobs(tiny, PROMPT + tokens)[19:-1, :TOKENS]
    rows[:, list(bias)] += list(bias.values())
    for index, row in enumerate(rows):
        counts = np.bincount(tokens[:index], minlength=TOKENS)
        assert (row - 0.4 * counts - 0.7 * (counts > 0)).argmax() == tokens[index]
    assert tokens.count(7) > 1


def test_draws_follow_the_distribution_over_real_tokens(llm, tiny):
    choices = llm.generate([PROMPT], SamplingParams(n=4000, seed=0, temperature=1.5, max_tokens=1))[0].outputs
    counts = np.bincount([choice.token_ids[0] for choice in choices], minlength=TOKENS)
    weights = np.exp(oracle_logprobs(tiny, PROMPT)[-1, :TOKENS] / 1.5)
    expected = 4000 * weights / weights.sum()
    assert len(counts) == TOKENS
    assert ((counts - expected) ** 2 / expected).sum() < TOKENS + 4 * (2 * TOKENS) ** 0.5  # chi-squared, four sigmas


def test_logprobs_are_finite_under_narrow_sampling(llm):
    entries = reply(llm, top_k=1, logprobs=5, ignore_eos=True).logprobs
    assert entries == reply(llm, temperature=0, logprobs=5, ignore_eos=True).logprobs
    assert all(len(entry) == 5 and np.isfinite([each.logprob for each in entry.values()]).all() for entry in entries)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e30},
        {"temperature": 1e-4},
        {"top_p": 1e-300},
        {"min_p": 1},
        {"top_k": 10**30},
        {"seed": -(10**40)},
        {"repetition_penalty": 1e-300, "logit_bias": {PROMPT[0]: -np.inf, PROMPT[1]: 1e30}},
        {"repetition_penalty": 1e30},
        {"logprobs": 10**12, "max_tokens": 10**30, "stop_token_ids": list(range(ROWS)), "min_tokens": 0},
    ],
)
def test_extreme_settings_still_give_real_tokens(llm, settings):
    tokens = reply(llm, **settings).token_ids
    assert tokens and all(0 <= token < TOKENS for token in tokens)


def test_allowed_ids_and_bad_words(llm):
    assert set(reply(llm, allowed_token_ids=[97, 98], max_tokens=60, seed=0, temperature=9).text) == {"a", "b"}
    text = reply(llm, allowed_token_ids=[97, 98, 99], bad_words=["ab", "c"], max_tokens=60, seed=4, temperature=9).text
    assert "ab" not in text and "c" not in text and "a" in text


def test_min_tokens_holds_back_every_kind_of_end(llm):
    assert reply(llm, logit_bias={EOS: 100}, min_tokens=5, seed=0).token_ids[5:] == [EOS]
    assert reply(llm, logit_bias={65: 100}, stop_token_ids=[65], min_tokens=3, seed=0).token_ids[3:] == [65]
    assert reply(llm, logit_bias={65: 100}, stop="A", min_tokens=3).text == "AAA"


@pytest.mark.parametrize("second", [END_OF_TURN, ord("#")])
def test_an_end_listed_only_in_the_generation_config(folder, second):
    edit_json(folder / "generation_config.json", eos_token_id=[BOS, second])
    with LLM(folder) as llm:
        for end in (second, EOS):
            choice = reply(llm, logit_bias={end: 100}, skip_special_tokens=False)
            assert (choice.text, choice.token_ids, choice.finish_reason, choice.stop_reason) == (
                "",
                [end],
                "stop",
                None,
            )
            assert reply(llm, logit_bias={end: 100}, ignore_eos=True).token_ids == [end] * 16


def test_generation_defaults_apply_only_without_parameters(folder):
    edit_json(folder / "generation_config.json", temperature=0.3, top_k=1, max_new_tokens=3, do_sample=True)
    with LLM(folder) as llm:
        assert llm.generate([PROMPT])[0].outputs[0].token_ids == reply(llm, temperature=0, max_tokens=3).token_ids
        assert reply(llm, seed=1, ignore_eos=True) != reply(llm, seed=2, ignore_eos=True)
    with LLM(folder, generation_config="vllm", override_generation_config={"top_p": 0.5}) as llm:
        assert llm.get_default_sampling_params() == SamplingParams(top_p=0.5)


@pytest.mark.parametrize(
    ("said", "settings", "text", "finish", "stop"),
    [
        ("你好🙂", {}, "你好🙂", "length", None),
        ("one END two", {"stop": ["END"]}, "one ", "stop", "END"),
        ("one EN", {"stop": ["END"]}, "one EN", "length", None),
        ("one END two", {"stop": "END", "include_stop_str_in_output": True}, "one END", "stop", "END"),
        ("aaab!", {"stop": ["aab", "!"]}, "a", "stop", "aab"),
        ("好。再见", {"stop": ["。"]}, "好", "stop", "。"),
        ("a.b", {"stop_token_ids": [46]}, "a.", "stop", 46),
        (b"a\xffb\xe4\xbd", {}, "a\ufffdb\ufffd", "length", None),
        ([97, END_OF_TURN, 98], {}, "ab", "length", None),
        ([97, END_OF_TURN, 98], {"skip_special_tokens": False}, "a<eot>b", "length", None),
        ([97, END_OF_TURN, 98], {"stop_token_ids": [END_OF_TURN]}, "a", "stop", END_OF_TURN),
        ([97, END_OF_TURN, 98], {"stop": ["<eot>"]}, "a", "stop", "<eot>"),
    ],
)
def test_the_text_is_the_same_streamed_and_not(llm, monkeypatch, said, settings, text, finish, stop):
    tokens = list(said.encode() if isinstance(said, str) else said)
    script(monkeypatch, llm, tokens)
    choice = reply(llm, max_tokens=len(tokens), **settings)
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (text, finish, stop)
    script(monkeypatch, llm, tokens)
    assert "".join(llm.stream(PROMPT, SamplingParams(max_tokens=len(tokens), **settings))) == text


def test_a_bad_word_of_white_space_bans_itself(llm):
    params = SamplingParams(logit_bias={10: 100, 32: 50}, bad_words=["\n"], max_tokens=3, temperature=0)
    assert llm.generate("a", params)[0].outputs[0].text == "   "
