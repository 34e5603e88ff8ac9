"""Brings a conversation with tools into a form that its template takes, whichever API or model it came from."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from abreast.text.chat.events import joined
from abreast.text.chat.formats import CallFormat, ReplyFormat
from abreast.text.chat.parser import ReplyParser
from abreast.text.chat.probe import Ids, Json, Traits
from abreast.text.messages import REASONING_FIELDS, merging, with_reasoning
from abreast.text.schemas import mapped

_NINE = re.compile(r"[A-Za-z0-9]{9}")


def adapt(messages: Sequence[Json], traits: Traits, form: ReplyFormat, calls: CallFormat) -> list[Json]:
    """Takes what ``normalise`` gave. A conversation that its template can take stays as it is."""
    result = _with_ids([_with_parts(message, form) for message in messages], traits.ids)
    if not traits.shows_developer:
        result = [it | {"role": "system"} if it["role"] == "developer" else it for it in result]
    if not traits.several_systems:
        result = merging(result, "system")
    if traits.shows_calls and not traits.several_calls:
        result = list(_one_call_each(result))
    result = [_for_template(message, traits, calls) for message in result]
    if traits.result_role is None:
        result = _results_as_text(result)
    return result if traits.user_after_calls else list(_closing_each_turn(result, traits))


def with_tools_as_text(messages: Sequence[Json], tools: Sequence[Any], traits: Traits, form: CallFormat) -> list[Json]:
    """For a template that does not list them by itself."""
    if traits.tools_in_system:
        key, as_text = traits.tools_in_system
        given = json.dumps([tool["function"] for tool in tools], ensure_ascii=False) if as_text else list(tools)
        system, *rest = messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
        return [system | {key: given}, *rest]
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.write([("NAME", {"KEY": "VALUE"})])
    if form.envelope:
        example = form.write([("NAME", "JSON_OBJECT")]).replace('"NAME"', "NAME")
    text = f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    if traits.takes_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def plain_tool(tool: Mapping[str, Any]) -> Json:
    """For a template that fails on a list of types, on a default that is no string, or without a description."""

    def plain(schema: Json) -> Json:
        kind = schema.get("type", "string")
        own = {"type": kind[0] if isinstance(kind, list) and kind else kind}
        own |= {"default": json.dumps(schema["default"])} if not isinstance(schema.get("default", ""), str) else {}
        inner = {"array": {"items": {"type": "string"}}, "object": {"additionalProperties": {"type": "string"}}}
        return {
            "description": "",
            **({} if "properties" in schema else inner.get(str(own["type"]), {})),
            **schema,
            **own,
        }

    function = whole_tool(tool)["function"]
    return {**tool, "function": function | {"parameters": mapped(function["parameters"], plain)}}


def whole_tool(tool: Mapping[str, Any]) -> Json:
    function = {"description": "", **tool["function"]}
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return {**tool, "function": function | {"parameters": parameters}}


def _with_parts(message: Json, form: ReplyFormat) -> Json:
    """A reply's whole text may come back as content, and only a template for ``<think>`` expects that."""
    if message["role"] != "assistant" or form.is_plain:
        return message
    for own in (ReplyFormat(), replace(form, calls=())):
        if message["content"].lstrip().startswith(tuple(filter(None, (own.text.opener, *(own.reasoning or ())[:1])))):
            parts = joined(ReplyParser(own, {}).feed(message["content"], "stop"))
            return with_reasoning(message | {"content": parts.text}, parts.reasoning)
    return message


def _with_ids(messages: Sequence[Json], style: Ids) -> list[Json]:
    """Gives each call an id that the template takes, and each result the id and the name of its call."""
    result, open_calls, count = [], list[tuple[Any, Json]](), itertools.count()
    for message in messages:
        if message.get("tool_calls"):
            open_calls = [(it.get("id"), it | {"id": _id_of(it, style, next(count))}) for it in message["tool_calls"]]
            message = message | {"tool_calls": [call for _, call in open_calls]}
        elif message["role"] == "tool":
            given, name = message.get("tool_call_id"), message.get("name")
            fitting = [
                it for it in open_calls if (it[0] == given if given else name in (None, it[1]["function"]["name"]))
            ]
            if fitting:
                open_calls.remove(fitting[0])
                message = {"name": fitting[0][1]["function"]["name"], **message, "tool_call_id": fitting[0][1]["id"]}
            elif style == "nine":
                message = message | {"tool_call_id": _nine(str(given))}
        result.append(message)
    return result


def _id_of(call: Json, style: Ids, index: int) -> str:
    if style == "named":
        return f"functions.{call['function']['name']}:{index}"
    given = str(call.get("id") or f"call_{index}")
    return _nine(given) if style == "nine" else given


def _nine(given: str) -> str:
    return given if _NINE.fullmatch(given) else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _one_call_each(messages: Sequence[Json]) -> Iterator[Json]:
    """Each further call becomes a turn of its own, just before its result."""
    waiting: list[Json] = []

    def turns(count: int) -> Iterator[Json]:
        for _ in range(count):
            yield {"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]}

    for index, message in enumerate(messages):
        if message["role"] != "tool":
            yield from turns(len(waiting))
        elif own := [call for call in waiting if call["id"] == message.get("tool_call_id")]:
            waiting.insert(0, waiting.pop(waiting.index(own[0])))
            yield from turns(1)
        if len(calls := message.get("tool_calls", ())) > 1:
            answered = messages[index + 1].get("tool_call_id") if index + 1 < len(messages) else None
            first, *waiting = sorted(calls, key=lambda call: call["id"] != answered)
            message = message | {"tool_calls": [first]}
        yield message
    yield from turns(len(waiting))


def _for_template(message: Json, traits: Traits, form: CallFormat) -> Json:
    if message["role"] == "tool" and traits.result_role:
        return message | {"role": traits.result_role}
    if message["role"] != "assistant":
        return message
    message = {"reasoning_content": "", **message} if traits.needs_reasoning else dict(message)
    calls, thought = message.get("tool_calls"), message.get("reasoning_content")
    if calls and not traits.shows_calls:
        written = form.write(
            [(it["function"]["name"], it["function"]["arguments"]) for it in message.pop("tool_calls")]
        )
        message["content"] = "\n".join(filter(None, (message["content"], written)))
    elif calls:
        if traits.arguments_as_text:
            message["tool_calls"] = [it | {"function": _with_text_arguments(it["function"])} for it in calls]
        if thought and message["content"] and not traits.reasoning_with_text_and_calls:
            message["content"] = f"{thought}\n\n{message['content']}"
            message = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        message["content"] = (message["content"] if traits.text_with_calls else "") or traits.blank
    if thought and traits.reasoning_as_part:
        parts = {"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"] or ""}
        message["content"] = list(parts)
    elif not (calls or message["content"] or traits.takes_empty_reply):
        message["content"] = " "
    return message


def _with_text_arguments(function: Json) -> Json:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _results_as_text(messages: Sequence[Json]) -> list[Json]:
    """As one turn of the user, together with what the user then says, since many templates want turns to alternate."""
    result: list[Json] = []
    after_result = False
    for message in messages:
        if is_result := message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if after_result and message["role"] == "user":
            message = message | {"content": f"{result.pop()['content']}\n{message['content']}"}
        result.append(message)
        after_result = is_result
    return result


def _closing_each_turn(messages: Sequence[Json], traits: Traits) -> Iterator[Json]:
    """Mistral's templates let the user speak only once the assistant has answered in text."""
    for before, message in itertools.pairwise([{"role": None}, *messages]):
        if message["role"] == "user" and (before["role"] == "tool" or before.get("tool_calls")):
            yield {"role": "assistant", "content": "" if traits.takes_empty_reply else " "}
        yield message
