"""Reasoning, text and calls come out the same wherever the reply is cut into chunks."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.text.chat import known
from abreast.text.chat.events import joined
from abreast.text.chat.formats import ReplyFormat
from abreast.text.chat.parser import ReplyParser
from abreast.text.messages import normalise

CITY, ODD = '{"city": "北京"}', r'{"a": [{"b": "}</tool_call>\"\\"}], "c": {}}'
KINDS = {"s": "string", "n": "integer", "b": "boolean", "l": "array", "o": ["string", "null"]}
SCHEMAS = {"f": {"properties": {key: {"type": kind} for key, kind in KINDS.items()}}, "g": None}
SAME = object()


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(**raw):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in raw.items())
    return f"<tool_call>\n<function=f>\n{pairs}</function>\n</tool_call>"


def read(text, name="hermes", ending="stop", start="reply", **options):
    form = known.HARMONY if name == "openai" else ReplyFormat()
    form, found = ReplyFormat(**vars(form) | {"calls": known.CALLS[name]}), []
    for chunks in (
        list(text),
        *([text[:place], text[place:]] for place in range(0, len(text) + 1, 1 + len(text) // 200)),
    ):
        parser = ReplyParser(form, SCHEMAS, start, **options)
        found.append(joined([*(event for chunk in chunks for event in parser.feed(chunk)), *parser.feed("", ending)]))
    assert all(each == found[0] for each in found)
    assert parser.has_called == (bool(found[0].calls) and all(it.is_whole for it in found[0].calls))
    return found[0]


@pytest.mark.parametrize(
    ("name", "text", "said", "calls"),
    [
        ("hermes", f"我查一下。\n{call(CITY)}\n{call(ODD, 'g')}\n", "我查一下。", [CITY, ODD]),
        ("hermes", f"{call('{}')}Done.", "Done.", ["{}"]),
        ("hermes", '<tool_call>{"arguments": {"a":1}, "name": "f"}</tool_call>', "", ['{"a": 1}']),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', "", ["{}"]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>', "", ['{"a": 1}']),
        ("hermes", call('{"a": "one\ntwo\t"}'), "", [r'{"a": "one\ntwo\t"}']),
        ("hermes", call('{"a": "say "hi" now"}'), "", [r'{"a": "say \"hi\" now"}']),
        ("hermes", call(r'{"a": "\d \ud83d\ude00 \ud83d",}'), "", ['{"a": "\\\\d 😀 \ufffd"}']),
        ("hermes", call('""'), "", ["{}"]),
        ("hermes", call(json.dumps(CITY)), "", [CITY]),
        ("hermes", call('"Paris"'), SAME, []),
        ("hermes", call("[1]"), SAME, []),
        ("hermes", call('{"a": NaN}'), SAME, []),
        ("hermes", call('{"a": 1e999}'), SAME, []),
        ("hermes", call('{"a": "x" "b": 1}'), SAME, []),
        ("hermes", call('{"a": "open}'), SAME, []),
        ("hermes", call('{"a": ' + "[" * 80 + "]" * 80 + "}"), SAME, []),
        ("hermes", "a < b <tool_call> is a tag <tool_ ", SAME, []),
        ("hermes", "<tool_call>{oops}</tool_call> <tool_call>{", SAME, []),
        (
            "llama3_json",
            f'{{"name": "f", "parameters": {CITY}}}; {{"type": "function", "name": "g"}}',
            "",
            [CITY, "{}"],
        ),
        ("llama3_json", '{"name": "Ann", "parameters": {}}', SAME, []),
        ("llama3_json", '{"name": "f", "age": 3}', SAME, []),
        ("llama3_json", ' Say {"name": "f", "parameters": {}}', SAME, []),
        (
            "pythonic",
            "[f(s='it\\'s', l=(1, None), b=True), g()]",
            "",
            ['{"s": "it\'s", "l": [1, null], "b": true}', "{}"],
        ),
        ("pythonic", "[1] is a footnote", SAME, []),
        ("qwen3_xml", xml(s="007", n="007", b="True", o="None"), "", ['{"s": "007", "n": 7, "b": true, "o": null}']),
        (
            "qwen3_xml",
            xml(s="  [1]\n", l="['a']", o="7", x="7"),
            "",
            [r'{"s": "  [1]\n", "l": ["a"], "o": "7", "x": 7}'],
        ),
        ("qwen3_xml", xml(s="a</parameter> b", n="many"), "", ['{"s": "a</parameter> b", "n": "many"}']),
        ("qwen3_xml", xml(s="a").removeprefix("<tool_call>\n"), "", ['{"s": "a"}']),
        ("qwen3_xml", xml(s="a", n=3).replace("</parameter>\n", ""), "", ['{"s": "a", "n": 3}']),
        ("qwen3_xml", xml(s="a\n<parameter=s>\n<b>"), "", [r'{"s": "a\n<parameter=s>\n<b>"}']),
        ("hermes", call('{"a": "print("hi")"}'), "", [r'{"a": "print(\"hi\")"}']),
        ("hermes", call('{"a": ["x" "y"]}'), SAME, []),
        ("glm47", "Use <tool_call> for that", SAME, []),
        ("minicpm5", '<function name="f"><param name="s"><![CDATA[<a>]]></param></function>', "", ['{"s": "<a>"}']),
        ("mistral", f'[TOOL_CALLS] [{{"name": "f", "arguments": {CITY}, "id": "abcdefghi"}}]', "", [CITY]),
        ("glm4", f"f\n{CITY}", "", [CITY]),
        ("glm4", "f is a letter", SAME, []),
        (
            "openai",
            f"<|channel|>commentary<|message|>Hm<|end|><|start|>assistant"
            f" to=functions.f<|channel|>commentary json<|message|>{CITY}",
            "Hm",
            [CITY],
        ),
    ],
)
def test_a_call_is_an_object_or_stays_text(name, text, said, calls):
    parts = read(text, name)
    assert parts.text == (text if said is SAME else said)
    assert [(it.arguments, it.is_whole) for it in parts.calls] == [(it, True) for it in calls]


@pytest.mark.parametrize("name", known.CALLS)
def test_a_forced_call_that_is_cut_anywhere_leaks_no_markup_and_can_be_sent_back(name):
    form = known.CALLS[name][0]
    text = form.write([("f", {"s": 'a "b"', "l": [1.5, None]}), ("g", {})][: 1 if form.next is None else 2])
    for place in range(len(text) + 1):
        parts = joined(ReplyParser(ReplyFormat(calls=(form,)), SCHEMAS, forced=True).feed(text[:place], "length"))
        assert not parts.text, text[:place]
        calls = [{"function": {"name": it.name, "arguments": it.arguments}} for it in parts.calls]
        (message,) = normalise([{"role": "assistant", "tool_calls": calls}], "")
        assert all(isinstance(it["function"]["arguments"], dict) for it in message.get("tool_calls", ()))
    assert [json.loads(it.arguments) for it in parts.calls if it.is_whole][:1] == [{"s": 'a "b"', "l": [1.5, None]}]


@pytest.mark.parametrize(("lead", "said"), [("", ""), ("So ", "So <|channel|>analysis")])
def test_a_cut_opener_of_reasoning_is_dropped_only_where_reasoning_may_begin(lead, said):
    text, streamed = f"{lead}<|channel|>analysis", ReplyParser(known.HARMONY, {})
    assert joined([*streamed.feed(text), *streamed.feed("", "length")]).text == said
    assert joined(ReplyParser(known.HARMONY, {}).feed(text, "length")).text == said


def test_a_cut_call_keeps_its_arguments_and_is_not_whole():
    (cut,) = read('Hm <tool_call>{"name": "f", "arguments": {"a": "cu', ending="length").calls
    assert (cut.arguments, cut.is_whole) == ('{"a": "cu', False)
    assert read('Hm <tool_call>{"na', ending="length").text == "Hm"


def test_only_an_enforced_call_streams():
    form = ReplyFormat(calls=known.CALLS["hermes"])
    for enforced, kinds in ((True, ["call", "arguments"]), (False, [])):
        assert [it.kind for it in ReplyParser(form, SCHEMAS, enforced=enforced).feed(call(CITY)[:-20])] == kinds


def test_calls_that_never_end_are_not_read_again_and_again(monkeypatch):
    text, tries, announce = "<tool_call>\n<function=f>\n<parameter=s>\nabc\n" * 100, [], ReplyParser._announce
    monkeypatch.setattr(ReplyParser, "_announce", lambda *given: (tries.append(1), announce(*given)))
    assert joined(ReplyParser(ReplyFormat(calls=known.CALLS["qwen3_xml"]), SCHEMAS).feed(text, "stop")).text == text
    assert len(tries) < 10


def test_without_parallel_calls_only_the_first_counts():
    assert [it.name for it in read(call("{}") + call("{}", "g"), parallel=False).calls] == ["f"]


@pytest.mark.parametrize(
    ("start", "text", "thought", "said", "calls"),
    [
        ("reply", "\n<think>\n想 </thin \n一想\n</think>\n\n好 </think> ", "想 </thin \n一想", "好 </think> ", 0),
        ("reasoning", "a\n</think>\nb", "a", "b", 0),
        ("reasoning", "<think>cut <", "cut <", "", 0),
        ("mid-reasoning", " on</think>b", " on", "b", 0),
        ("mid-text", " <think>x</think>", "", " <think>x</think>", 0),
        ("reply", "<think></think>", "", "", 0),
        ("reply", " <thin", "", " <thin", 0),
        ("reply", "Use <think>x</think>", "", "Use <think>x</think>", 0),
        ("reasoning", f"Now.\n{call(CITY)}\n", "Now.", "", 1),
        ("reasoning", f"Maybe {call(CITY)}? No.</think>No.", f"Maybe {call(CITY)}? No.", "No.", 0),
    ],
)
def test_reasoning(start, text, thought, said, calls):
    parts = read(text, start=start)
    assert (parts.reasoning, parts.text, len(parts.calls)) == (thought, said, calls)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), st.booleans(), st.sampled_from([None, 1]))
def test_any_json_comes_through_unchanged(arguments, as_ascii, indent):
    text = call(json.dumps(arguments, ensure_ascii=as_ascii, indent=indent))
    parser = ReplyParser(ReplyFormat(calls=known.CALLS["hermes"]), SCHEMAS)
    (found,) = joined(
        [*(event for character in text for event in parser.feed(character)), *parser.feed("", "stop")]
    ).calls
    assert json.loads(found.arguments) == arguments


@settings(derandomize=True, database=None, max_examples=400, deadline=None)
@given(st.sampled_from(sorted(known.CALLS)), st.data(), st.sampled_from(["stop", "length"]))
def test_a_damaged_call_never_gives_a_whole_one_that_does_not_parse(name, data, ending):
    text = known.CALLS[name][0].write([("f", {"s": "a", "l": [1, {"k": None}]}), ("g", {})])
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    text = text[:start] + data.draw(st.text('"\\{}[],:\n<x1', max_size=3)) + text[min(end, start + 9) :]
    form = ReplyFormat(calls=known.CALLS[name])
    parser = ReplyParser(form, SCHEMAS)
    parts = joined([*(event for character in text for event in parser.feed(character)), *parser.feed("", ending)])
    assert parts == joined(ReplyParser(form, SCHEMAS).feed(text, ending))
    assert all(isinstance(json.loads(it.arguments), dict) for it in parts.calls if it.is_whole)
