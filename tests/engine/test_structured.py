"""Replies under a grammar. The model is random, so all that is right in them is the grammar's doing."""

import json
import re
import signal
import subprocess
import threading

import jsonschema
import pydantic
import pytest

from abreast import LLM, AbreastError, SamplingParams, StructuredOutputsParams
from abreast.text import grammar_source, grammar_trial, guide

from support.engines import bits

WORD = {"type": "string", "maxLength": 4}
SMALL = {"type": "integer", "minimum": -20, "maximum": 300}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age=SMALL, alive={"type": "boolean"}),
    record(城市={"enum": ["北京", "上海", 'a"b\\', None, 1.5]}, kind={"const": {"a": [1]}}),
    {"type": "array", "items": SMALL | {"multipleOf": 7}, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, {"type": "null"}], "items": False, "minItems": 2},
    {"type": "number", "exclusiveMinimum": 0.25, "exclusiveMaximum": 0.5},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    {"type": "string", "minLength": 3, "maxLength": 3},
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    {"anyOf": [record(a=SMALL), {"type": ["null", "boolean"]}]},
    {"oneOf": [record(kind={"const": "x"}, x=SMALL), record(kind={"const": "y"}, y=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 9}]},
    {"$defs": {"node": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})}, "$ref": "#/$defs/node"},
    {"type": "object", "properties": {"a": SMALL, "b": WORD}, "required": ["b"], "additionalProperties": False},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "required": ["on"], "maxProperties": 1},
]


def replies(llm, n=12, max_tokens=200, **form):
    params = SamplingParams(n=n, seed=0, max_tokens=max_tokens, structured_outputs=StructuredOutputsParams(**form))
    ended = [it.text for it in llm.generate("x", params)[0].outputs if it.finish_reason == "stop"]
    assert ended
    return ended


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_reply_that_ends_by_itself_validates(llm, schema):
    for text in replies(llm, json=schema):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_the_other_forms(llm):
    class Point(pydantic.BaseModel, extra="forbid"):
        x: int = pydantic.Field(ge=0, le=9)

    assert all(0 <= Point.model_validate_json(text).x <= 9 for text in replies(llm, json=Point))
    assert all(isinstance(json.loads(text), dict) for text in replies(llm, 60, 400, json_object=True))
    assert all(re.fullmatch(r"[ab]{2,5}\d?", text) for text in replies(llm, regex=r"[ab]{2,5}[0-9]?"))
    assert set(replies(llm, 100, choice=["是", "是的", 'a "b" (c)|\n'])) == {"是", "是的", 'a "b" (c)|\n'}
    for grammar in ('start: "(" start ")" | "x"', 'root ::= "(" root ")" | "x"'):
        assert all(
            text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2) for text in replies(llm, grammar=grammar)
        )


@pytest.mark.parametrize("max_tokens", [5, pytest.param(70, marks=pytest.mark.slow)])
def test_a_grammar_that_is_followed_in_another_thread_gives_the_same_bits(tiny, llm, monkeypatch, max_tokens):
    forms = {"choice": ["abcde", "xy"]}, {"regex": "([a-f]x[0-9]){20}"}, {"json_object": True}
    params = [SamplingParams(n=4, seed=2, max_tokens=max_tokens, logprobs=2, structured_outputs=it) for it in forms]
    monkeypatch.setattr(guide.Guide, "is_slow", False)
    expected = llm.generate(["x"] * 3, params)
    monkeypatch.setattr(guide.Guide, "is_slow", True)
    with LLM(tiny, device="cpu", kv_cache_memory_bytes=32_000, max_model_len=80) as tight:
        for ours, theirs in zip(tight.generate(["x"] * 3, params), expected, strict=True):
            assert bits(ours) == bits(theirs)
            assert [it.finish_reason for it in ours.outputs] == [it.finish_reason for it in theirs.outputs]
        assert tight._engine.scheduler.preemptions


def test_a_thousand_optional_properties_work(llm):
    schema = record(**{f"p{index}": {"type": "boolean"} for index in range(1000)}) | {"required": ["p999"]}
    for text in replies(llm, 2, 900, json=schema):
        jsonschema.validate(json.loads(text), schema)


def test_a_reply_outlasts_the_lexers_room_for_states(llm, monkeypatch):
    def reply(regex):
        params = SamplingParams(seed=0, n=2, max_tokens=100, structured_outputs={"regex": regex})
        return [output.text for output in llm.generate("x", params)[0].outputs]

    expected = reply("[a-c]*a[a-c]{20}b[a-c]{200}")
    monkeypatch.setattr(grammar_source, "MAX_STATES", 250)
    for _ in range(2):  # the second finds the lexer as the first left it
        assert reply("([a-c]*a[a-c]{20}b[a-c]{200})") == expected


def test_the_compile_limit_does_not_count_time_in_which_the_trial_does_not_run(llm, monkeypatch):
    def paused(process, *arguments, **options):
        process.send_signal(signal.SIGSTOP)
        threading.Timer(1, process.send_signal, [signal.SIGCONT]).start()
        return communicate(process, *arguments, **options)

    communicate = subprocess.Popen.communicate
    monkeypatch.setattr(subprocess.Popen, "communicate", paused)
    monkeypatch.setattr(grammar_trial, "SECONDS", 0.5)
    assert replies(llm, 1, regex="paused") == ["paused"]


def test_preemption_keeps_the_place_in_the_grammar(tiny, llm):
    params = SamplingParams(n=6, seed=2, max_tokens=70, logprobs=0, guided_decoding={"regex": "([a-f]x[0-9]){20}"})
    with LLM(tiny, device="cpu", kv_cache_memory_bytes=32_000, max_model_len=80) as tight:
        assert bits(tight.generate("x", params)[0]) == bits(llm.generate("x", params)[0])
        assert tight._engine.scheduler.preemptions


@pytest.mark.parametrize(
    ("form", "said"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "JSON schema cannot be enforced"),
        ({"json": {"$ref": "other.json#/a"}}, "JSON schema cannot be enforced"),
        ({"json": "{not json"}, "json must be a JSON schema"),
        ({"json": {"description": "x" * 300_000}}, "the limit is"),
        ({"regex": "a?" * 2000}, "regex cannot be enforced: it is too complex"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced"),
        ({"grammar": "root ::= ("}, "grammar cannot be enforced"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "exactly one"),
    ],
)
def test_what_cannot_be_enforced_is_refused(llm, form, said):
    with pytest.raises(AbreastError, match=said) as caught:
        llm.generate("x", SamplingParams(structured_outputs=form))
    assert "\n" not in str(caught.value)


def test_a_grammar_that_would_crash_or_hang_llguidance_is_refused(llm, monkeypatch):
    chain = "".join(f"r{index}:r{index + 1}\n" for index in range(19_000))
    with pytest.raises(AbreastError, match="nested too deeply"):
        replies(llm, grammar=f'start: r0\n{chain}r19000: "a"')
    monkeypatch.setattr(grammar_trial, "SECONDS", 1)
    with pytest.raises(AbreastError, match="takes over 1 s"):
        replies(llm, regex="a?" * 100_000)
