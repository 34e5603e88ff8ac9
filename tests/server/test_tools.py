"""Tool calls and reasoning, as the openai package reads them."""

import json

import jsonschema
import pytest

from abreast import SamplingParams

from support.checkpoints import EOS, TEMPLATE, edit_json
from support.engines import script
from support.server import CHAT, HELLO, serving
from support.template_shapes import SHAPES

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
    with serving(tiny, {"chat_template": "{{ tools }}[CALLS]" + TEMPLATE}) as server:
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


def test_a_call_that_is_cut_leaks_nothing_and_is_taken_back(tool_server):
    server, _ = tool_server
    for most in (5, 30, 46):
        asked = {"tools": TOOLS, "tool_choice": {"function": {"name": "weather"}}, "max_tokens": most}
        (choice,) = server.json(CHAT, messages=HELLO, **asked)["choices"]
        assert choice["finish_reason"] == "length" and not choice["message"]["content"]
        assert server.json(CHAT, messages=[*HELLO, choice["message"], *HELLO], tools=TOOLS, max_tokens=1)
    assert choice["message"]["tool_calls"][0]["function"]["arguments"].startswith("{")


def test_the_library_does_what_the_server_does(server, llm):
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    reply = server.json(CHAT, messages=HELLO, seed=1, return_token_ids=True, **asked)
    (output,) = llm.chat(HELLO, SamplingParams(seed=1, max_tokens=None), **asked)
    assert output.prompt_token_ids == reply["prompt_token_ids"] and '"weather"' in output.prompt
    (call,) = output.outputs[0].tool_calls
    assert call["function"] == reply["choices"][0]["message"]["tool_calls"][0]["function"]
    assert call["function"]["name"] in llm.chat([*HELLO, output.outputs[0].message, *HELLO])[0].prompt


def test_the_named_template_for_tools_is_used(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(SHAPES["gemma4"][0])
    with serving(folder) as server:
        for tools, start in ((TOOLS, "[tools]"), (None, "<s>[user]")):
            tokens = server.json("/tokenize", messages=HELLO, tools=tools)["tokens"]
            assert server.json("/detokenize", tokens=tokens)["prompt"].startswith(start)


def test_effort_defaults_and_the_budget_of_thinking(tiny):
    template = "{{ reasoning_effort }}|{{ mood }}" + TEMPLATE + "<think>{{ '' if enable_thinking else '</think>' }}"
    defaults = {"enable_thinking": False, "mood": "calm"}
    with serving(tiny, {"chat_template": template}, default_chat_template_kwargs=defaults) as server:

        def prompt(**asked):
            return server.json("/detokenize", **server.json("/tokenize", messages=HELLO, **asked))["prompt"]

        assert prompt().startswith("|calm") and prompt().endswith("</think>")
        assert prompt(reasoning_effort="high").startswith("high|calm") and prompt(reasoning_effort="high")[-8] != "/"
        assert prompt(chat_template_kwargs={"mood": "wild"}).startswith("|wild")
        asked = {"reasoning_effort": "low", "max_tokens": 20, "logit_bias": {97: 100}, "thinking_token_budget": 5}
        message = server.json(CHAT, messages=HELLO, **asked)["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == ("a" * 5, "a" * (20 - 5 - len("</think>")))
