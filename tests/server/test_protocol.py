"""The routes, through the openai package and as plain HTTP."""

import asyncio
import re

import numpy as np
import openai
import pydantic
import pytest

from abreast import BeamSearchParams, SamplingParams, __version__

from support.checkpoints import BOS, EOS, edit_json, oracle_logprobs
from support.engines import script
from support.server import CHAT, COMPLETE, HELLO, serving, strict_json


def joined(events, index=0):
    own = [choice for event in events for choice in event["choices"] if choice["index"] == index]
    assert [bool(choice["finish_reason"]) for choice in own] == [False] * (len(own) - 1) + [True]
    return "".join(choice["delta"].get("content", "") if "delta" in choice else choice["text"] for choice in own)


def test_the_openai_package_gets_the_offline_reply_in_each_way(server, llm):
    options = {"seed": 3, "max_tokens": 30, "n": 2, "top_p": 0.9, "presence_penalty": 0.5}
    (expected,) = llm.chat(HELLO, SamplingParams(logprobs=2, top_k=50, **options))
    asked = {
        "model": "tiny",
        "messages": HELLO,
        "logprobs": True,
        "top_logprobs": 2,
        "extra_body": {"top_k": 50},
    } | options

    async def streamed():
        async with server.openai("AsyncOpenAI").chat.completions.stream(**asked) as stream:
            return [event async for event in stream] and stream.current_completion_snapshot

    whole = server.openai().chat.completions.create(**asked)
    for reply in (whole, asyncio.run(streamed())):
        for ours, theirs in zip(reply.choices, expected.outputs, strict=True):
            assert (ours.message.role, ours.message.content, ours.finish_reason) == (
                "assistant",
                theirs.text,
                theirs.finish_reason,
            )
            assert [it.logprob for it in ours.logprobs.content] == [
                next(iter(it.values())).logprob for it in theirs.logprobs
            ]
            assert all(len(it.top_logprobs) == 2 and it.bytes for it in ours.logprobs.content)
    assert whole.usage.prompt_tokens == len(expected.prompt_token_ids) and expected.prompt_token_ids.count(BOS) == 1
    assert whole.usage.completion_tokens == sum(len(it.token_ids) for it in expected.outputs)
    assert server.json(CHAT, messages=HELLO, max_tokens=1)["usage"]["prompt_tokens_details"] == {"cached_tokens": 16}


def test_parse(server):
    class Pet(pydantic.BaseModel):
        legs: int = pydantic.Field(ge=2, le=8)
        tame: bool

    reply = server.openai().chat.completions.parse(model="tiny", messages=HELLO, response_format=Pet)
    assert 2 <= reply.choices[0].message.parsed.legs <= 8
    for form in (
        {"guided_choice": ["a", "b"]},
        {"guided_regex": "[ab]"},
        {"structured_outputs": {"grammar": 'start: "a"'}},
    ):
        assert server.json(COMPLETE, prompt="x", **form)["choices"][0]["text"] in ("a", "b")


@pytest.fixture(scope="module")
def float_server(tiny):
    """With the arithmetic of the oracle."""
    with serving(tiny, {"dtype": "float32"}) as client:
        yield client


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("prompt", ["a 你b", [[BOS, *"a 你b".encode()]] * 2])
def test_echo_scores_the_prompt(float_server, tiny, prompt, max_tokens):
    server, ids = float_server, [BOS, *"a 你b".encode()]
    asked = {"prompt": prompt, "echo": True, "logprobs": 5, "max_tokens": max_tokens, "top_k": 1, "temperature": 1}
    choices = server.json(COMPLETE, **asked)["choices"]
    assert [choice["index"] for choice in choices] == list(range(1 if isinstance(prompt, str) else 2))
    for choice in (*choices, server.events(COMPLETE, **asked)[0]["choices"][0]):
        logprobs = choice["logprobs"]
        assert choice["text"].startswith("a 你b") and {len(column) for column in logprobs.values()} == {7 + max_tokens}
        assert logprobs["text_offset"] == [0, 0, 1, 2, 2, 2, 3, 4][: 7 + max_tokens]
        assert logprobs["tokens"][:3] == ["<s>", "a", " "] and logprobs["token_logprobs"][0] is None
        rows = oracle_logprobs(tiny, ids, half_cache=True)[:, :260]
        assert np.allclose(logprobs["token_logprobs"][1:7], rows[range(6), ids[1:]], atol=1e-3)
        assert np.allclose(
            [max(top.values()) for top in logprobs["top_logprobs"][1:]], rows.max(1)[: 6 + max_tokens], atol=1e-3
        )


def test_an_ending_token_has_its_entry(server, monkeypatch):
    script(monkeypatch, server.llm, [EOS])
    (choice,) = server.json(COMPLETE, prompt=[[5, 6]], echo=True, logprobs=1, max_tokens=1)["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == 3 and choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("said", "options", "text"),
    [("你好🙂", {}, "你好🙂"), ("one END two", {"stop": "END"}, "one "), ("one EN", {"stop": ["END", ""]}, "one EN")],
)
def test_a_stream_adds_up_to_the_plain_reply(server, monkeypatch, said, options, text):
    options = options | {"max_tokens": len(said.encode())}
    for path, asked in ((CHAT, {"messages": HELLO}), (COMPLETE, {"prompt": "x"})):
        script(monkeypatch, server.llm, said.encode())
        assert joined(server.events(path, **asked, **options)) == text
        script(monkeypatch, server.llm, said.encode())
        (choice,) = server.json(path, **asked, **options)["choices"]
        assert choice.get("message", {}).get("content", choice.get("text")) == text


@pytest.mark.parametrize("usage", [None, {"include_usage": False}, {"include_usage": True}])
def test_the_usage_chunk_comes_only_when_asked_for(server, usage):
    events = server.events(COMPLETE, prompt=["ab", "c"], n=2, max_tokens=3, ignore_eos=True, stream_options=usage)
    counts = [event["usage"] for event in events if not event["choices"]]
    assert [(it["prompt_tokens"], it["completion_tokens"]) for it in counts] == [(5, 12)] * (
        usage == {"include_usage": True}
    )
    assert all(isinstance(joined(events, index), str) for index in range(4))


def test_text_parts_lengths_and_unknown_fields(server, capsys):
    plain = [{"role": role, "content": "hi"} for role in ("system", "user", "assistant", "user")]
    parts = [message | {"content": [{"type": "text", "text": "hi"}]} for message in plain]
    assert server.json("/tokenize", messages=parts) == server.json("/tokenize", messages=plain)
    for more in ({}, {"max_tokens": 9}, {"invented\nfield": 1}):
        reply = server.json(CHAT, messages=HELLO, max_completion_tokens=3, ignore_eos=True, **more)
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")
    assert r"'invented\nfield', which is ignored" in capsys.readouterr().err


def test_fields_left_out_come_from_the_generation_config(folder, llm):
    edit_json(
        folder / "generation_config.json",
        do_sample=True,
        temperature=0.3,
        top_k=7,
        repetition_penalty=1.4,
        max_new_tokens=40,
    )
    with serving(folder) as server:
        (choice,) = server.json(COMPLETE, prompt="x", seed=1, top_k=9, temperature=None)["choices"]
    params = SamplingParams(seed=1, temperature=0.3, top_k=9, repetition_penalty=1.4, max_tokens=40)
    assert choice["text"] == llm.generate("x", params)[0].outputs[0].text


def test_beams_in_both_spellings(server, llm):
    (result,) = llm.beam_search(["x"], BeamSearchParams(4, 8, length_penalty=0.5))
    texts, asked = (
        [it.text[1:] for it in result.sequences],
        {"prompt": "x", "max_tokens": 8, "length_penalty": 0.5, "use_beam_search": True},
    )
    assert [it["text"] for it in server.json(COMPLETE, n=4, **asked)["choices"]] == texts
    assert joined(server.events(COMPLETE, best_of=4, temperature=0, **asked)) == texts[0]
    stop = next(character for character in texts[0] if character.isascii())
    assert all(stop not in it["text"] for it in server.json(COMPLETE, n=4, stop=stop, **asked)["choices"])


def test_the_small_routes(server, llm):
    assert server.json("/tokenize", prompt="hé", add_special_tokens=False)["tokens"] == [104, 195, 169]
    assert server.json("/detokenize", tokens=[104, 195, 169]) == {"prompt": "hé"}
    assert strict_json(server.call("/tokenizer_info").text)["eos_token"] == "</s>"
    assert strict_json(server.call("/version").text) == {"version": __version__}
    assert [it.id for it in server.openai().models.list()] == ["tiny"] and server.call("/health").status == 200
    reply = server.json("/", prompt="c", history=[["a", "b"]], temperature=0, max_tokens=9)
    turns = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    text = llm.chat(turns, SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].text
    assert (reply["response"], reply["history"], reply["status"]) == (text, [["a", "b"], ["c", text]], 200)
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", reply["time"])


def test_metrics_count_what_was_done(server):
    names = (
        "prompt_tokens_total",
        "generation_tokens_total",
        "request_success_total",
        "time_to_first_token_seconds_count",
    )
    names += "inter_token_latency_seconds_count", "prefix_cache_queries_total", "e2e_request_latency_seconds_count"
    before = list(map(server.metric, names))
    server.json(COMPLETE, prompt=[1, 2, 3], max_tokens=5, ignore_eos=True)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 5, 1, 1, 4, 3, 1]
    assert 'vllm:kv_cache_usage_perc{engine="0",model_name="tiny"} 0.0' in server.call("/metrics").text


def test_without_a_template_only_chat_is_refused(folder):
    edit_json(folder / "tokenizer_config.json", drop=["chat_template"])
    with serving(folder) as server:
        assert server.json(COMPLETE, prompt="x", max_tokens=1)["usage"]["completion_tokens"] == 1
        with pytest.raises(openai.BadRequestError, match="--chat-template"):
            server.openai().chat.completions.create(model="tiny", messages=HELLO)
