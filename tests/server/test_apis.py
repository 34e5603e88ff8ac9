"""The Responses, Messages and Ollama APIs, as their makers' packages read them."""

import json

import anthropic
import ollama
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from abreast.server import response_store

from support.checkpoints import EOS
from support.engines import script
from support.server import CHAT, HELLO, assert_released, serving
from support.template_shapes import SHAPES

SCHEMA = {"type": "object", "required": ["agent"], "properties": {"agent": {"type": "string"}}}
FUNCTION = {"name": "find", "description": "Finds.", "parameters": SCHEMA}
CHAT_TOOLS, TOOLS = [{"type": "function", "function": FUNCTION}], [{"type": "function", **FUNCTION}]
CLAUDE_TOOLS = [{"name": "find", "description": "Finds.", "input_schema": SCHEMA}]
SAID = "Hm.\n</think>\n\n好。\n" + SHAPES["qwen3.5"][1].partition("\n\n")[2]
ARGUMENTS = {"agent": "007", "count": 7}
KEY = "secret"


class Answer(BaseModel):
    sure: bool


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, {"chat_template": SHAPES["qwen3.5"][0]}, api_key=[KEY]) as server:
        send = server.send
        server.send = lambda path, body, headers: send(path, body, headers or {"Authorization": f"Bearer {KEY}"})
        server.responses, server.messages = server.openai(key=KEY).responses, server.anthropic(KEY).messages
        server.llama = server.ollama(headers={"Authorization": f"Bearer {KEY}"})
        yield server


@pytest.fixture
def prompts(server, monkeypatch):
    """Of the requests so far."""
    seen, submit = [], server.llm._engine.submit
    monkeypatch.setattr(server.llm._engine, "submit", lambda it, flow: (seen.append(it.prompt), submit(it, flow)))
    return seen


@pytest.fixture
def say(server, monkeypatch):
    return lambda text: script(monkeypatch, server.llm, [*text.encode(), EOS])


def test_all_four_give_the_same_prompt_and_text(server, prompts):
    system, off = {"role": "system", "content": "Be brief."}, {"temperature": 1, "seed": 3}
    chat = server.json(CHAT, messages=[system, *HELLO], tools=CHAT_TOOLS, max_tokens=9, **off)["choices"][0]["message"]
    response = server.responses.create(
        instructions="Be brief.", input="Hello", tools=TOOLS, max_output_tokens=9, extra_body=off
    )
    message = server.messages.create(
        model="tiny", system="Be brief.", messages=HELLO, tools=CLAUDE_TOOLS, max_tokens=9, extra_body=off
    )
    llama = server.llama.chat("tiny:latest", [system, *HELLO], tools=CHAT_TOOLS, options={"num_predict": 9, **off})
    texts = {chat["reasoning"], response.output[0].content[0].text, message.content[0].thinking, llama.message.thinking}
    assert len(texts) == len(set(prompts)) == 1
    assert (response.status, message.stop_reason, llama.done_reason) == ("incomplete", "max_tokens", "length")
    counted = server.messages.count_tokens(model="tiny", system="Be brief.", messages=HELLO, tools=CLAUDE_TOOLS)
    assert counted.input_tokens == message.usage.input_tokens == response.usage.input_tokens == llama.prompt_eval_count


def assert_went_back(prompt):
    assert all(it in prompt for it in ("Hm.\n</think>", "好。", "<parameter=agent>\n007\n", " Bond<eot>")), prompt


def test_a_tool_loop_over_responses(server, say, prompts):
    say(SAID)
    with server.responses.stream(model="tiny", input="Hello", tools=TOOLS) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [it.sequence_number for it in events] == list(range(len(events)))
    whole = server.responses.create(input="Hello", tools=TOOLS)
    for response in (streamed, whole, server.responses.retrieve(whole.id)):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, call.name) == ("Hm.", "好。", "find")
        assert json.loads(call.arguments) == ARGUMENTS and response.status == "completed"
        assert response.usage.output_tokens_details.reasoning_tokens == len("Hm.\n</think>")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Bond"}
    references = [{"type": "item_reference", "id": it.id} for it in whole.output]
    server.responses.create(input=[result], previous_response_id=whole.id, tools=TOOLS)
    server.responses.create(input=[*HELLO, *whole.output, result], tools=TOOLS)
    server.responses.create(input=[*HELLO, *references, result], tools=TOOLS)
    assert len(set(prompts[-3:])) == 1
    assert_went_back(prompts[-1])


def test_codexs_tools_are_functions_to_the_model(server, say, prompts):
    tools = [
        {"type": "web_search"},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "a", "tools": TOOLS},
    ]
    say(SAID.replace("find", "a__find") + SHAPES["qwen3.5"][1][8:].replace("find", "patch").replace("agent", "input"))
    *_, found, patched = output = server.responses.create(input="x", tools=tools).output
    assert (found.namespace, found.name, patched.type, patched.input) == ("a", "find", "custom_tool_call", "007")
    result = {"type": "custom_tool_call_output", "call_id": patched.call_id, "output": "Done"}
    server.responses.create(input=[*HELLO, *HELLO, *output, result], tools=tools, max_output_tokens=1)
    assert all(it in prompts[-1] for it in ("Hello\n\nHello", "<function=a__find>", "<parameter=input>\n007", " Done"))


def test_each_event_of_a_response_has_the_fields_that_openai_requires(server, say):
    say(SAID)
    for event in server.call("/v1/responses", {"input": "x", "tools": TOOLS, "stream": True}).text.split("\n\n")[:-1]:
        name, data = event.split("\n")
        assert name == f"event: {TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix('data: ')).type}"
    Response.model_validate(server.json("/v1/responses", input="x"))


def test_responses_are_kept_within_a_bound(server, monkeypatch):
    monkeypatch.setattr(response_store, "MOST_RESPONSES", 2)
    first, second, third = (server.responses.create(input="x", max_output_tokens=1).id for _ in range(3))
    unkept = server.responses.create(input="x", max_output_tokens=1, store=False).id
    server.responses.delete(second)
    assert server.responses.create(input="x", max_output_tokens=1, previous_response_id=third)
    for gone in (first, second, unkept):
        with pytest.raises(openai.BadRequestError, match="keeps the last 2") as caught:
            server.responses.create(input="x", previous_response_id=gone)
        assert caught.value.code == "previous_response_not_found"


def test_a_tool_loop_over_messages(server, say, prompts):
    say(SAID)
    asked = {"model": "tiny", "max_tokens": 300, "tools": CLAUDE_TOOLS}
    with server.messages.stream(messages=HELLO, **asked) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, server.messages.create(messages=HELLO, **asked)):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.input, message.stop_reason) == ("Hm.", "好。", ARGUMENTS, "tool_use")
        assert thought.signature
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Bond"}]}
        turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        server.messages.create(messages=[*HELLO, *turns], **asked)
        assert_went_back(prompts[-1])


def test_a_message_is_continued_and_stopped(server, say, prompts):
    say(" is 4. END")
    turns = [*HELLO, {"role": "assistant", "content": "It"}]
    message = server.messages.create(model="tiny", max_tokens=30, messages=turns, stop_sequences=[" END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" is 4.", "stop_sequence", " END")
    assert prompts[0].endswith("It")


def test_a_tool_loop_over_ollama(server, say, prompts):
    say(SAID)
    chunks = list(server.llama.chat("tiny", HELLO, tools=CHAT_TOOLS, stream=True))
    message = server.llama.chat("tiny", HELLO, tools=CHAT_TOOLS).message
    assert "".join(it.message.content for it in chunks) == message.content == "好。" and message.thinking == "Hm."
    assert [call for it in chunks for call in it.message.tool_calls or ()] == list(message.tool_calls)
    assert message.tool_calls[0].function.arguments == ARGUMENTS
    assert [it.done for it in chunks] == [False] * (len(chunks) - 1) + [True] and chunks[-1].eval_duration > 0
    server.llama.chat("tiny", [*HELLO, message, {"role": "tool", "tool_name": "find", "content": "Bond"}])
    assert_went_back(prompts[-1])


def test_ollama_generates_and_describes_the_model(server, say, prompts):
    say("a</think>b")
    assert server.llama.generate("tiny", "Hello", system="Hi").response == "b" and "[system]Hi" in prompts[-1]
    assert server.llama.generate("tiny", "Hello", raw=True).response == "a</think>b" and prompts[-1] == "Hello"
    assert server.llama.generate("tiny").done_reason == "load"
    shown = server.llama.show("tiny")
    assert shown.capabilities == ["completion", "tools", "thinking"] and shown.modelinfo["llama.context_length"] == 1024
    assert [it.model for it in server.llama.list().models] == [it.model for it in server.llama.ps().models] == ["tiny"]
    assert [it.display_name for it in server.anthropic(KEY).models.list()] == ["tiny"]


def test_structured_text_with_reasoning_turned_off(server):
    schema = Answer.model_json_schema() | {"additionalProperties": False}
    asked = {"model": "tiny", "messages": HELLO}
    response = server.responses.parse(input="x", text_format=Answer, reasoning={"effort": "none"})
    off = {"thinking": {"type": "disabled"}, "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    texts = server.messages.create(max_tokens=99, **asked, **off).content[0].text, response.output_text
    for text in (*texts, server.llama.chat(**asked, format=schema, think=False).message.content):
        Answer.model_validate_json(text)


def test_a_call_that_is_cut_is_never_given_as_whole(server, say):
    most = len(SAID.encode()) - 60
    say(SAID)
    assert server.responses.create(input="x", tools=TOOLS, max_output_tokens=most).output[-1].status == "incomplete"
    say(SAID)
    message = server.messages.create(model="tiny", messages=HELLO, tools=CLAUDE_TOOLS, max_tokens=most)
    assert (message.content[-1].input, message.stop_reason) == ({}, "max_tokens")
    say(SAID)
    assert not server.llama.chat("tiny", HELLO, tools=CHAT_TOOLS, options={"num_predict": most}).message.tool_calls


def test_each_has_its_own_errors_and_header_for_the_key(server):
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as caught:
        server.anthropic("wrong").messages.create(model="tiny", messages=HELLO, max_tokens=1)
    assert caught.value.body["type"] == "error" and caught.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(ollama.ResponseError, match=r"^The API key is missing"):
        server.ollama().list()
    with pytest.raises(ollama.ResponseError, match=r"^There is no model 'other'") as caught:
        server.llama.chat("other", HELLO)
    assert caught.value.status_code == 404
    for route in json.loads(server.call("/openapi.json").text)["paths"].keys() - {"/health", "/version", "/metrics"}:
        assert server.call(route, {}, {"x-api-key": "wrong"}).status == 401
        assert server.call(route, {}, {"x-api-key": KEY, "Origin": "http://other.example"}).status == 403


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ("/v1/responses", {"input": "x", "tools": [{"type": "web_search"}]}, "only functions"),
        ("/v1/responses", {"input": "x", "background": True}, "not supported"),
        ("/v1/responses", {"input": []}, "input is empty"),
        ("/v1/messages", {"messages": HELLO}, "max_tokens is missing"),
        (
            "/v1/messages",
            {"max_tokens": 1, "messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "only text",
        ),
        ("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "text"}] * 20_000}]}, "and parts"),
        ("/api/chat", {"messages": [HELLO[0] | {"images": ["a"]}]}, "only text"),
        ("/api/generate", {"prompt": "x", "suffix": "y"}, "not supported"),
        ("/v1/embeddings", {"input": "x"}, "abreast serve MODEL sentence-transformers"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, path, body, words):
    response = server.call(path, body)
    assert response.status == 400 and words in response.text
    assert_released(server)


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/api/chat"])
def test_an_overflow_has_the_words_that_litellm_and_langchain_look_for(server, path):
    messages = [{"role": "user", "content": "x" * 2000}]
    text = server.call(path, {"messages": messages, "input": messages, "max_tokens": 1}).text
    assert "This model's maximum context length is 1024" in text and "prompt is too long: 20" in text


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", "base_url ends in /v1"),
        ("/v1/v1/messages", "base_url has no /v1"),
        ("/v1/api/chat", "host has no path"),
        ("/v1/audio/speech", "only text"),
        ("/v1/batches", "run-batch"),
        ("/api/pull", "abreast serve A B"),
        ("/v1/other", "/openapi.json"),
    ],
)
def test_a_missing_route_says_what_to_use(server, path, hint):
    response = server.call(path, {})
    assert response.status == 404 and hint in response.text and ("base_url" in hint) == ("base_url" in response.text)
