"""Tool calls and reasoning, as the openai package reads them."""

import json

import jsonschema
import pytest

from support.checkpoints import EOS, TEMPLATE, edit_json
from support.engines import script
from support.server import CHAT, HELLO, serving

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/c"}},
    "required": ["city"],
    "additionalProperties": False,
}
CITY["$defs"] = {"c": {"enum": ["北京", "上海"]}}
TOOLS = [{"type": "function", "function": it} for it in ({"name": "weather", "parameters": CITY}, {"name": "time"})]
CALLS = [("weather", '{"city": "北京"}'), ("weather", '{"city": "上海"}')]
SAID = {
    "hermes": "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {it}}}\n</tool_call>' for name, it in CALLS),
    "llama3_json": "; ".join(f'{{"name": "{name}", "parameters": {it}}}' for name, it in CALLS),
}


def both_ways(server, before=int, **asked):
    chat, asked = server.openai().chat.completions, {"model": "tiny", "messages": HELLO} | asked
    before()
    whole = chat.create(**asked)
    before()
    with chat.stream(**asked) as stream:
        return whole.choices[0], stream.until_done().current_completion_snapshot.choices[0]


@pytest.fixture(scope="module", params=SAID)
def tool_server(request, tiny):
    with serving(tiny, tool_call_parser=request.param) as server:
        yield server, SAID[request.param]


def test_two_calls_and_their_way_back_in(tool_server, monkeypatch):
    server, said = tool_server
    for choice in both_ways(server, lambda: script(monkeypatch, server.llm, [*said.encode(), EOS]), tools=TOOLS):
        calls = choice.message.tool_calls
        assert [(it.function.name, it.function.arguments) for it in calls] == CALLS and calls[0].id != calls[1].id
        assert choice.finish_reason == "tool_calls" and not choice.message.content
        messages = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": calls[0].id, "content": "晴"}]
        prompt = server.json("/detokenize", tokens=server.json("/tokenize", messages=messages, tools=TOOLS)["tokens"])
        assert all(text in prompt["prompt"] for text in (said, "晴", '"name": "time"'))


def test_with_none_a_call_is_text_and_one_call_is_one(tool_server, monkeypatch):
    server, said = tool_server
    script(monkeypatch, server.llm, [*said.encode(), EOS])
    assert server.json(CHAT, messages=HELLO, tools=TOOLS, tool_choice="none")["choices"][0]["message"] == {
        "role": "assistant",
        "content": said,
    }
    assert (
        len(
            server.json(CHAT, messages=HELLO, tools=TOOLS, parallel_tool_calls=False)["choices"][0]["message"][
                "tool_calls"
            ]
        )
        == 1
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_random_model_is_made_to_call(tool_server, choice, seed):
    found = []
    for reply in both_ways(tool_server[0], tools=TOOLS, tool_choice=choice, seed=seed, logit_bias={EOS: 3}):
        assert reply.finish_reason == "tool_calls" and not reply.message.content
        found.append([(it.function.name, json.loads(it.function.arguments)) for it in reply.message.tool_calls])
    assert found[0] == found[1] and (choice == "required" or [name for name, _ in found[0]] == ["weather"])
    for name, arguments in found[0]:
        jsonschema.validate(arguments, CITY if name == "weather" else {"const": {}})


def test_a_form_that_cannot_be_read_is_refused_for_auto(tiny):
    with serving(tiny, {"chat_template": "{{ tools }}[TOOL_CALLS]" + TEMPLATE}) as server:
        assert server.error(CHAT, {"messages": HELLO, "tools": TOOLS})["param"] == "tool_choice"


def test_thinking_is_split_out_and_comes_before_a_grammar(folder, monkeypatch):
    markers = {
        str(260 + index): {"content": it, "special": True}
        for index, it in enumerate(("<think>", "</think>", "<tool_call>", "</tool_call>"))
    }
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=markers)
    with serving(folder) as server:
        script(monkeypatch, server.llm, [260, *"\n想\n".encode(), 261, *"\n\n好".encode(), EOS])
        for choice in both_ways(server):
            assert (choice.message.reasoning_content, choice.message.content) == ("想", "好")
        monkeypatch.undo()
        bias = {260: 30, 261: 40, 97: 39}  # it can close only once it has opened
        (choice,) = server.json(
            CHAT, messages=HELLO, guided_choice=["yes"], logit_bias=bias, seed=4, return_token_ids=True
        )["choices"]
        assert choice["message"]["content"] == "yes" and choice["token_ids"][0] == 260
        (choice,) = server.json(
            CHAT,
            messages=HELLO,
            tools=TOOLS[1:],
            tool_choice="required",
            logit_bias={260: -100, EOS: 50},
            return_token_ids=True,
        )["choices"]
        assert choice["token_ids"][0] == 262 and choice["message"]["tool_calls"][0]["function"] == {
            "name": "time",
            "arguments": "{}",
        }
