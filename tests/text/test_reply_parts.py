"""Tool calls and reasoning come out the same wherever the text is cut."""

import pytest
from abreast.text.tool_calls import ToolCalls
from abreast.text.tool_formats import HERMES, LLAMA3, format_of

from abreast.text.reasoning import Reasoning

CITY, ODD = '{"city": "北京"}', r'{"a": [{"b": "}</tool_call>\"\\"}], "c": {}}'


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def cuts(text):
    return [list(text), *([text[:place], text[place:]] for place in range(len(text) + 1))]


@pytest.mark.parametrize(
    ("form", "text", "said", "calls"),
    [
        (HERMES, f"我查一下。\n{call('f', CITY)}\n{call('g', ODD)}\n", "我查一下。", [("f", CITY), ("g", ODD)]),
        (HERMES, f"{call('f', '{}')}Done. ", "Done.", [("f", "{}")]),
        (HERMES, '<tool_call>{"arguments": {"a":1}, "name": "f"}</tool_call>', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>', "", [("f", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', "", [("f", '{"a": "cu')]),
        (HERMES, "a < b <tool_call> is a tag <tool_ ", None, []),
        (HERMES, "<tool_call>{oops}</tool_call> <tool_call>{", None, []),
        (
            LLAMA3,
            f'{{"name": "f", "parameters": {CITY}}}; {{"type": "function", "name": "g", "parameters": {ODD}}}',
            "",
            [("f", CITY), ("g", ODD)],
        ),
        (LLAMA3, '{"name": "Ann", "parameters": {}}', None, []),
        (LLAMA3, ' Say {"name": "f", "parameters": {}}', None, []),
    ],
)
def test_tool_calls(form, text, said, calls):
    for chunks in cuts(text):
        parser = ToolCalls(form, ["f", "g"])
        fed = [*map(parser.feed, chunks), parser.feed("", last=True)]
        parts = [part for _, some in fed for part in some]
        named = [part for part in parts if part.name]
        assert "".join(words for words, _ in fed) == (text if said is None else said)
        assert [(it.name, "".join(part.arguments for part in parts if part.call == it.call)) for it in named] == calls
        assert [part.call for part in named] == list(range(len(calls)))


@pytest.mark.parametrize(
    ("opened", "text", "thought", "said"),
    [
        (False, "\n<think>\n想 </thin \n一想\n</think>\n\n好 </think> ", "想 </thin \n一想", "好 </think> "),
        (True, "a\n</think>\nb", "a", "b"),
        (True, "<think>cut <", "cut <", ""),
        (False, "<think></think>", "", ""),
        (False, " <thin", "", " <thin"),
        (False, "Use <think>x</think>", "", "Use <think>x</think>"),
    ],
)
def test_reasoning(opened, text, thought, said):
    for chunks in cuts(text):
        splitter = Reasoning(opened)
        fed = [*map(splitter.feed, chunks), splitter.feed("", last=True)]
        assert tuple(map("".join, zip(*fed, strict=True))) == (thought, said)


def test_the_form_is_read_off_the_template():
    templates = "{{ messages }}", "tools <tool_call>", 'tools ipython "parameters"', "tools [TOOL_CALLS]"
    assert list(map(format_of, templates)) == [HERMES, HERMES, LLAMA3, None]
