"""The offline API, as a program written for vLLM uses it."""

import copy
import gc
import os
import pickle
import signal
import threading
import time
import weakref

import numpy as np
import psutil
import pytest

from abreast import LLM, AbreastError, SamplingParams, TokensPrompt
from abreast.core import notices
from abreast.engine import calls

from support.checkpoints import BOS, TOKENS, oracle_logprobs, random_ids
from support.engines import assert_idle, bits
from support.ranks import eventually

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
HELLO = [{"role": "user", "content": "hello"}]


def test_outputs_have_vllms_fields(llm, tiny):
    params = SamplingParams(n=2, seed=3, max_tokens=5, logprobs=2, prompt_logprobs=1, ignore_eos=True)
    (output,) = llm.generate("abc", params)
    assert (output.prompt, output.prompt_token_ids, output.finished) == ("abc", [BOS, 97, 98, 99], True)
    assert type(output.prompt_logprobs) is list and output.prompt_logprobs[0] is None
    assert [choice.index for choice in output.outputs] == [0, 1]
    assert output.outputs[0].token_ids != output.outputs[1].token_ids
    for choice in output.outputs:
        ids = output.prompt_token_ids + choice.token_ids
        rows = oracle_logprobs(tiny, ids)[:-1, :TOKENS]
        entries = output.prompt_logprobs[1:] + choice.logprobs
        for token, row, entry, top in zip(ids[1:], rows, entries, [1] * 3 + [2] * 5, strict=True):
            order = np.argsort(-row).tolist()
            assert list(entry) == list(dict.fromkeys([token, *order[:top]]))
            assert [each.logprob for each in entry.values()] == pytest.approx(row[list(entry)], abs=5e-3)
            assert entry[order[0]].rank == 1 and abs(entry[token].rank - order.index(token) - 1) <= 1
        assert choice.cumulative_logprob == pytest.approx(rows[range(3, 8), choice.token_ids].sum(), abs=2e-2)
        assert (choice.finish_reason, choice.stop_reason, choice.finished()) == ("length", None, True)
    assert output.prompt_logprobs[1][97].decoded_token == "a"
    assert pickle.loads(pickle.dumps(output)) == output


def test_without_logprobs_there_are_none(llm):
    (output,) = llm.generate("abc", SamplingParams(ignore_eos=True))
    choice = output.outputs[0]
    assert (output.prompt_logprobs, choice.logprobs, choice.cumulative_logprob) == (None, None, None)
    assert len(choice.token_ids) == 16


def test_every_form_of_prompt(llm):
    ids = [BOS, 104, 105]
    expected = bits(llm.generate("hi", GREEDY)[0])
    forms = ["hi", {"prompt": "hi"}, TokensPrompt(prompt_token_ids=ids), ids, {"prompt_token_ids": np.array(ids)}]
    assert [bits(output) for output in llm.generate(forms, GREEDY)] == [expected] * 5
    for prompts in (*forms, iter(["hi"]), np.array(["hi"]), np.array([ids])):
        assert [bits(output) for output in llm.generate(prompts, [GREEDY])] == [expected]
    for old in (ids, [ids]):
        assert bits(llm.generate(prompt_token_ids=old, sampling_params=GREEDY, use_tqdm=False)[0]) == expected
    assert llm.generate([]) == []


def test_outputs_keep_the_order_of_the_prompts(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 1, 5)]
    outputs = llm.generate(["a", "b", "c"], params, priority=[2, 1, 0])
    assert [(each.prompt, len(each.outputs[0].token_ids)) for each in outputs] == [("a", 9), ("b", 1), ("c", 5)]


def test_every_entry_gives_the_model_one_bos(llm):
    tokenizer = llm.get_tokenizer()
    text = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    through_chat = llm.chat(HELLO, GREEDY)[0]
    ids = through_chat.prompt_token_ids
    assert text == through_chat.prompt == "<s>[user]hello<eot>[assistant]" and ids.count(BOS) == 1
    assert ids == llm.generate(text, GREEDY)[0].prompt_token_ids == tokenizer(text).input_ids
    assert ids == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)
    assert "".join(llm.stream(HELLO, GREEDY)) == "".join(llm.stream(text, GREEDY)) == through_chat.outputs[0].text


def test_chat_options(llm):
    def prompt(messages, **options):
        return llm.chat(messages, SamplingParams(max_tokens=1), **options)[0].prompt

    assert len(llm.chat([HELLO, HELLO])) == 2
    assert prompt([{"role": "user", "content": [{"type": "text", "text": "hello"}]}]) == prompt(HELLO)
    started = [*HELLO, {"role": "assistant", "content": "Well, "}]
    assert prompt(started, add_generation_prompt=False, continue_final_message=True).endswith("[assistant]Well, ")
    template = "{{ mood }} {{ tools | tojson }}"
    options = {"chat_template": template, "tools": [{"name": "<天气>"}], "chat_template_kwargs": {"mood": "calm"}}
    assert prompt(HELLO, **options) == 'calm [{"name": "<天气>"}]'


def test_a_reply_ends_with_the_context(tiny):
    with LLM(tiny, max_model_len=40) as llm:
        for max_tokens in (None, 1000):
            choice = llm.generate([random_ids(30)], SamplingParams(max_tokens=max_tokens, ignore_eos=True))[0].outputs[
                0
            ]
            assert (len(choice.token_ids), choice.finish_reason) == (10, "length")
        full = llm.generate([random_ids(40)], SamplingParams(prompt_logprobs=0, n=2))[0]
        assert len(full.prompt_logprobs) == 40 and [choice.token_ids for choice in full.outputs] == [[], []]
        kept = llm.generate([random_ids(99)], SamplingParams(truncate_prompt_tokens=7))[0].prompt_token_ids
        assert kept == random_ids(99)[-7:]


def test_streams_interleave_with_calls_and_free_their_pages(llm):
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)
    first, dropped, never_started = (llm.stream("abc", params) for _ in range(3))
    chunks = [next(first)]
    next(dropped)
    whole = llm.generate("abc", SamplingParams(seed=1, max_tokens=20, ignore_eos=True))[0].outputs[0].text
    del dropped
    chunks += first
    assert "".join(chunks) == llm.generate("abc", params)[0].outputs[0].text
    assert "".join(chunks).startswith(whole[:-1]) and never_started
    assert_idle(llm)


def test_ctrl_c_at_any_moment_leaves_the_engine_sound(llm):
    prompts = [random_ids(70, seed) for seed in range(6)]
    params = SamplingParams(n=2, seed=0, max_tokens=30, logprobs=1, ignore_eos=True)
    expected = [bits(output) for output in llm.generate(prompts, params)]
    for delay in np.linspace(0.001, 0.03, 25):
        llm.reset_prefix_cache()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                llm.generate(prompts, params)
        assert_idle(llm)
        assert [bits(output) for output in llm.generate(prompts, params)] == expected


def test_an_idle_engine_uses_no_cpu_and_a_closed_one_has_no_threads(tiny):
    before = set(threading.enumerate())
    with LLM(tiny, device="cpu", num_threads=3) as llm:
        llm.generate("a")
        helpers = {thread.native_id for thread in set(threading.enumerate()) - before if "abreast" in thread.name}

        def spent():
            return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in helpers)

        def rests():
            settled = spent()
            time.sleep(1)
            return spent() == settled

        assert len(helpers) == 2 and eventually(rests)  # its last spins take long on a busy machine
    assert not helpers & {thread.native_id for thread in threading.enumerate()}
    llm.close()
    with pytest.raises(AbreastError, match="closed"):
        llm.generate("a")


def test_dropping_an_llm_frees_it(tiny):
    llm = LLM(tiny, device="cpu")
    next(llm.stream("a", GREEDY))
    executor = weakref.ref(llm._engine.executor)
    del llm
    gc.collect()
    assert executor() is None


def test_a_long_call_shows_progress(llm, monkeypatch, capsys):
    monkeypatch.setattr(calls, "progress", lambda *given, **style: notices.progress(*given, **style | {"delay": 0}))
    llm.generate(["a"] * 3, use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate(["a"] * 3)
    assert "3/3" in capsys.readouterr().err


def test_compact_logprobs_read_like_the_lists(llm):
    requests, _ = calls.prepare(llm._engine, ["abcdef"], SamplingParams(prompt_logprobs=3, logprobs=1, seed=0))
    (compact,) = calls.run_all(llm._engine, requests, compact=True, show_progress=False)
    plain = requests[0].output()
    assert type(compact.prompt_logprobs) is not list and compact == plain == copy.deepcopy(compact)
    assert compact.prompt_logprobs[-2:] == plain.prompt_logprobs[-2:] and compact.prompt_logprobs[0] is None


def test_token_ids_alone_and_dummy_weights(folder):
    for path in folder.iterdir():
        if path.name != "config.json":
            path.unlink()
    replies = []
    for backend in ("cpu", "torch"):
        with LLM(folder, load_format="dummy", skip_tokenizer_init=True, backend=backend, device="cpu") as llm:
            replies.append(llm.generate([[1, 2, 3]], GREEDY)[0].outputs[0])
            with pytest.raises(AbreastError, match="skip_tokenizer_init"):
                llm.generate("text")
    assert replies[0] == replies[1] and replies[0].text == "" and len(replies[0].token_ids) == 12


def test_closing_from_a_signal_handler_ends_the_call(tiny, monkeypatch):
    llm = LLM(tiny, device="cpu")
    run, before = llm._engine.executor.run, signal.signal(signal.SIGUSR1, lambda *_: llm.close())
    monkeypatch.setattr(llm._engine.executor, "run", lambda step: (signal.raise_signal(signal.SIGUSR1), run(step))[1])
    try:
        with pytest.raises(AbreastError, match="closed"):
            llm.generate("a", SamplingParams(ignore_eos=True))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not hasattr(llm._engine.executor, "_pool")
