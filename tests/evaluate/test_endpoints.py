"""An OpenAI-compatible server as the model."""

import email.utils
import random
import time

import pytest

from abreast.evaluate.endpoints.client import _retry_after

from support.datasets import write
from support.endpoints import stand_in
from support.server import serving

KEY = "sk-never-write-this-down"


def right(call):
    return f"It is {call.text[:-1]}."


@pytest.fixture(scope="module")
def ours(tiny):
    """Before capsys starts, or the log handler of ROUGE's absl would close pytest's file when uvicorn closes it."""
    with serving(tiny) as server:
        yield server


def test_our_own_server_scores_as_the_model_does_in_process(evaluate, ours, tiny, data, sums):
    def outcome(model, *more):
        done = evaluate("--models", model, "--data-dir", data, "--max-out-len", 6, "--limit", 2, "--datasets", *more)
        assert done.status == 0, done.err
        return [{key: it for key, it in record.items() if key not in ("prompt", "digest")} for record in done.records]

    for more in (
        ["ceval_ppl", "hellaswag", "wikitext2_ppl", "ceval_gen", "--system", "Be right."],
        [sums, "--samples", 2, "--generation-kwargs", "temperature=1.5", "--hf-type", "base"],
    ):
        assert outcome(f"{ours.url}/v1", *more) == outcome(tiny, *more)


def test_no_item_is_lost_or_counted_twice_under_429s_and_dropped_connections(evaluate, sums):
    rng, faults = random.Random(0), [None, None, None, "drop", "cut", (429, {"Retry-After": "0"}), (503,)]

    def slowly(call):
        time.sleep(0.005)
        return right(call)

    with stand_in(slowly, lambda _: rng.choice(faults)) as server:
        done = evaluate("--models", server.url, "--datasets", sums, "--concurrency", 3, "--retry", 40)
    assert done.status == 0 and len(server.calls) > 60 and server.most_open == 3, done.err
    assert [record["reply"] for record in done.records] == [f"It is {it}." for it in range(100, 140)]
    assert (done.scores[0]["value"], done.scores[0]["items"]) == (100, 40)


def test_retry_after_is_respected(evaluate, sums):
    with stand_in(right, lambda call: (429, {"Retry-After": "0.3"}) if call.number == 1 else None) as server:
        assert evaluate("--models", server.url, "--datasets", sums, "--limit", 1).status == 0
    assert server.calls[2].at - server.calls[1].at >= 0.3
    assert _retry_after(email.utils.formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=5)
    assert _retry_after("soon") is None


def test_a_server_that_goes_away_stops_the_run_and_reuse_asks_only_for_the_rest(evaluate, sums):
    with stand_in(right, lambda call: "drop" if call.number > 25 else None) as server:
        command = "--models", server.url, "--datasets", sums, "--concurrency", 1, "--retry", 2, "--reuse"
        stopped = evaluate(*command)
        assert (stopped.status, len(stopped.records)) == (1, 25) and "add --reuse" in stopped.err
        server.fault, server.calls = lambda _: None, []
        assert evaluate(*command).scores[0]["value"] == 100 and len(server.calls) == 1 + 15
        server.models = ["another"]
        assert "model was 'remote'" in evaluate(*command).err
    assert "cannot be reached" in evaluate(*command).err


@pytest.mark.parametrize("source", ["flag", "flag=", "environment", "file"])
def test_the_key_is_sent_and_never_written_down(evaluate, sums, tmp_path, monkeypatch, source):
    with stand_in(right, lambda call: (400,) if call.text == "101?" else None) as server:
        text = f"from opencompass.models import OpenAI\nmodels = [dict(type=OpenAI, path='remote', key='{KEY}',\n"
        text += f"openai_api_base='{server.url}/chat/completions', query_per_second=500, batch_size=8)]"
        if source == "environment":
            monkeypatch.setenv("OPENAI_API_KEY", KEY)
        model = write(tmp_path / "api.py", text) if source == "file" else server.url
        more = {"flag": ["--api-key", KEY], "flag=": [f"--api_key={KEY}"]}.get(source, [])
        command = "--models", model, "--datasets", sums, "--limit", 3, "--debug", "--hf-token", KEY[::-1], *more
        done = evaluate(*command)
        server.fault = lambda _: (401,)
        refused = evaluate(*command)
    assert {call.key for call in server.calls} == {f"Bearer {KEY}"} and "refuses the key" in refused.err
    assert done.status == 1 and "HTTP 400: No, Bearer ***" in done.records[1]["error"]
    files = [path.read_text() for path in done.folder.rglob("*") if path.is_file()]
    assert not [text for text in (*files, done.out, done.err, refused.err) if KEY in text or KEY[::-1] in text]


def test_what_an_endpoint_cannot_do_is_refused_before_any_item(evaluate, sums, data, tmp_path):
    with stand_in(lambda _: "x", models=["a", "b"]) as server:
        named, host = f"{server.url}#a", server.url.removeprefix("http://")
        unreadable = write(tmp_path / "m.py", f"models = [dict(path='a', key=secret('{KEY}'))]")
        for model, more, message in [
            (named, ["hellaswag"], "lacks echo with logprobs"),
            (server.url, [sums], "serves ['a', 'b']"),
            (f"http://me:{KEY}@{host}", [sums], "no password"),
            (f"{server.url}?key={KEY}", [sums], "no query"),
            (named, [sums, "--api-key", f"{KEY}\nx"], "no header may have"),
            (named, [sums, "--variants", "int8"], "loaded here"),
            (named, [sums, "--samples", 2], "is greedy"),
            (unreadable, [sums], "cannot be read"),
        ]:
            done = evaluate("--models", model, "--data-dir", data, "--datasets", *more)
            assert (done.status, done.folder) == (1, None) and message in done.err and KEY not in done.err, done.err
        server.calls.clear()
        assert "[user]\n100?" in evaluate("--models", named, "--datasets", sums, "--dry-run").out and not server.calls


def test_reasoning_is_kept_but_holds_no_answer(evaluate, sums):
    def thinking(call):
        return {"reasoning_content": right(call), "content": None if call.text == "100?" else "Unsure."}

    with stand_in(thinking) as server:
        done = evaluate("--models", server.url, "--datasets", sums, "--limit", 2)
    assert [(it["reply"], it["prediction"], it["scores"]["accuracy"]) for it in done.records] == [
        ("<think>It is 100.", None, 0),
        ("<think>It is 101.</think>Unsure.", "Unsure.", 0),
    ]
    assert "1 of 2 replies hold no answer" in done.err
    assert server.calls[-1].body.keys() == {"model", "messages", "temperature", "max_tokens", "stop"}


def test_fields_that_a_reasoning_model_refuses_are_replaced(evaluate, sums):
    def refuse(call):
        for name, text in (("max_tokens", "Use 'max_completion_tokens' instead."), ("stop", "'stop' is not supported")):
            if name in call.body:
                return 400, {}, text
        return None if call.body["temperature"] == 1 else (400, {}, "Only the default temperature is supported")

    with stand_in(lambda call: right(call) + "\nQuestion: more", refuse) as server:
        command = "--models", server.url, "--datasets", sums, "--limit", 1, "--api-key", "x"  # a part of max_tokens
        assert "Only the default temperature" in (done := evaluate(*command)).err and not done.folder
        assert evaluate(*command, "--generation-kwargs", "temperature=1").records[0]["reply"] == "It is 100."
