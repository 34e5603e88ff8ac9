"""Bad requests get a quick 4xx in OpenAI's shape, which names the field."""

from unittest import mock

import hypothesis
import pytest
import schemathesis

from abreast.server.routes import build_app

from support.checkpoints import edit_tensors
from support.server import CHAT, COMPLETE, HELLO, assert_released, serving, serving_several

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}]


@pytest.mark.parametrize(
    ("path", "fields", "param", "said"),
    [
        (COMPLETE, {"logit_bias": {"320": 1}}, "logit_bias", "0 to 259"),
        (COMPLETE, {"prompt": [320]}, "prompt", "0 to 319"),
        (COMPLETE, {"prompt": [[1], [-1]]}, "prompt", "Prompt 1"),
        (COMPLETE, {"prompt": []}, "prompt", "not empty"),
        (COMPLETE, {"prompt": [1, 2.5]}, "prompt", "whole numbers"),
        (COMPLETE, {"prompt": None}, "prompt", "valid string"),
        (COMPLETE, {"prompt": "\ud800"}, "prompt", ""),
        (COMPLETE, {"prompt": "x" * 3_000_000}, "prompt", "context of 1024"),
        (COMPLETE, {"prompt": ["x"] * 600}, "prompt", "512"),
        (COMPLETE, {"temperature": -1}, "temperature", "at least 0"),
        (COMPLETE, {"temperature": float("nan")}, "temperature", "finite"),
        (COMPLETE, {"max_tokens": "many"}, "max_tokens", "integer"),
        (COMPLETE, {"n": 129}, "n", "128"),
        (COMPLETE, {"logprobs": 21}, "logprobs", "20"),
        (COMPLETE, {"stop": ["a"] * 65}, "stop", "64"),
        (COMPLETE, {"stop": "a" * 257}, "stop", "256"),
        (COMPLETE, {"suffix": "x"}, "suffix", "not supported"),
        (COMPLETE, {"best_of": 3}, "best_of", "use_beam_search"),
        (COMPLETE, {"use_beam_search": True, "n": 17}, "n", "--dyn-max-beam-size"),
        (COMPLETE, {"use_beam_search": True, "presence_penalty": 1}, "presence_penalty", "use_beam_search"),
        (COMPLETE, {"guided_regex": "("}, "guided_regex", "cannot be enforced"),
        (COMPLETE, {"guided_json": {"description": "x" * 300_000}}, "guided_json", "limit"),
        (COMPLETE, {"guided_regex": "a", "allowed_token_ids": [98]}, None, "banned"),
        (CHAT, {"messages": IMAGE}, "messages", "only text"),
        (CHAT, {"messages": [{"content": "x"}]}, "messages[0].role", "missing"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens", "at least 1"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
        (
            CHAT,
            {"tools": [{"function": {"name": "f", "parameters": {"not": {}}}}], "tool_choice": "required"},
            "tools",
            "not",
        ),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "Add it"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "config.json"}}, "chat_template_kwargs", "may not set"),
        ("/detokenize", {"tokens": [2**40]}, "tokens", "0 to 259"),
    ],
)
def test_a_bad_field(server, path, fields, param, said):
    error = server.error(path, {COMPLETE: {"prompt": "x"}, CHAT: {"messages": HELLO}}.get(path, {}) | fields)
    assert error["param"] == param and said in error["message"] and len(error["message"]) < 600, error


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe{", b"[" * 100_000, b'{"n": ' + b"9" * 9000 + b"}"], ids=len
)
def test_a_body_that_is_no_object(server, body):
    assert "JSON" in server.error(CHAT, body)["message"]


def test_other_statuses(server):
    assert server.error(CHAT, {"model": "other", "messages": HELLO}, 404)["code"] == "model_not_found"
    assert "/v1" in server.error("/chat/completions", {}, 404)["message"]
    assert server.error(CHAT, None, 405)
    assert "8.0 MiB" in server.error(CHAT, b"", 413, {"Content-Length": str(10**10)})["message"]


def test_numbers_that_overflow_are_an_error_and_not_a_reply(folder):
    def enlarge(tensors):
        for name in (name for name in tensors if "v_proj" in name):
            tensors[name] *= 1e16

    edit_tensors(folder, enlarge)
    with serving(folder) as server:
        assert "float16" in server.error(COMPLETE, {"prompt": "x"}, 500)["message"]
        assert "float16" in server.events(CHAT, messages=HELLO)[-1]["error"]["message"]
        assert server.call("/health").status == 200


@pytest.fixture(scope="module")
def described(three):
    with serving_several(three, {"max_model_len": 48}) as server:
        yield server, schemathesis.openapi.from_url(f"{server.url}/openapi.json")


ROUTES = [
    (path, method.upper())
    for path, methods in build_app(mock.MagicMock(**{"first.budget.capacity": 0})).openapi()["paths"].items()
    for method, operation in methods.items()
    if operation.keys() & {"requestBody", "parameters"} and "lora" not in path
]


@pytest.mark.slow
@pytest.mark.parametrize(("path", "method"), ROUTES)
def test_schemathesis_finds_no_5xx(described, path, method):
    (server, schema), statuses = described, set()

    @hypothesis.settings(
        max_examples=40,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        hypothesis.strategies.one_of(
            *(schema[path][method].as_strategy(generation_mode=it) for it in schemathesis.GenerationMode)
        )
    )
    def check(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # or nearly all would end at 404
        statuses.add(case.call().status_code)
        assert max(statuses) < 500

    check()
    assert statuses & {400, 404}
    assert_released(server)
