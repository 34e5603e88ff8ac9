"""Checks a conversation, and brings it to the form that templates expect."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from abreast.core.errors import RequestError, brief, did_you_mean
from abreast.system.reservations import account
from abreast.text.json_size import structure_bytes

_EXAMPLE = "{'role': 'user', 'content': 'Hello'}"
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython", "observation")
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
"""Some clients put these beside the content. A template would drop them without a word."""
RESERVED_VARIABLES = ("messages", "chat_template", "add_generation_prompt", "continue_final_message", "tools")
"""A chat has fields of its own for these."""
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
"""Each template reads one of these, and each client sends one."""
ONLY_TEXT = "but Abreast reads only text, even with a model that could take images, sound or video."


def alternating(texts: Sequence[str]) -> list[dict[str, str]]:
    """The messages of a conversation in which the user and the assistant alternate. The user begins."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def merging(messages: Iterable[dict[str, Any]], *roles: str) -> list[dict[str, Any]]:
    """Messages of these roles that follow each other become one."""
    merged: list[dict[str, Any]] = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        own = list(group)
        is_text = all(it.keys() == {"role", "content"} and isinstance(it["content"], str) for it in own)
        merged += [own[0] | {"content": "\n\n".join(it["content"] for it in own)}] if role in roles and is_text else own
    return merged


def with_reasoning(message: dict[str, Any], reasoning: str) -> dict[str, Any]:
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else message


def normalise(conversation: Any, template: str) -> list[dict[str, Any]]:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError(f"messages must be a list of dicts such as {_EXAMPLE}, not {brief(conversation)}.")
    return [_message(message, f"messages[{index}]", template) for index, message in enumerate(conversation)]


def _message(message: Any, name: str, template: str) -> dict[str, Any]:
    message = message.model_dump() if hasattr(message, "model_dump") else message  # as the openai package gives it
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{name} must be a dict with a role, such as {_EXAMPLE}, not {brief(message)}.")
    role = message["role"]
    if role not in _ROLES and not any(f"{quote}{role}{quote}" in template for quote in "'\""):
        raise RequestError(
            f"{name} has the role {brief(role)}, which the chat template does not know. Use system, user, assistant "
            f"or tool.{did_you_mean(role, _ROLES)}"
        )
    result = {key: value for key, value in message.items() if value is not None and value != []}
    for key in result.keys() & _MEDIA:
        raise RequestError(f"{name} has {key!r}, {ONLY_TEXT} Remove it.")
    if role == "developer" and "developer" not in template:
        result["role"] = "system"
    content = message.get("content")
    thoughts = [it for key in REASONING_FIELDS if isinstance(it := result.get(key), str) and it][:1]
    if isinstance(content, list | tuple):
        parts = [(role == "assistant" and _is_thinking(part), part) for part in content]
        thoughts = thoughts or [part["thinking"] for is_thinking, part in parts if is_thinking]
        content = "\n".join(_text_of(part, name) for is_thinking, part in parts if not is_thinking)
    elif content is None and role == "assistant":
        content = ""
    if not isinstance(content, str):
        raise RequestError(f"The content of {name} must be a string or a list of text parts, not {brief(content)}.")
    if not isinstance(calls := result.pop("tool_calls", []), list | tuple):
        raise RequestError(f"The tool_calls of {name} must be a list, not {brief(calls)}.")
    if calls:
        result["tool_calls"] = [_tool_call(call, name) for call in calls]
    return with_reasoning(result | {"content": content}, "\n".join(thoughts))


def _is_thinking(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "thinking" and isinstance(part.get("thinking"), str)


def _text_of(part: Any, name: str) -> str:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type", "text") == "text" else part
    if not isinstance(text, str):
        kind = (part.get("type") or next(iter(part), None)) if isinstance(part, Mapping) else part
        raise RequestError(f"{name} has the part {brief(kind)}, {ONLY_TEXT} Remove that part.")
    return text


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    """OpenAI's clients give the arguments as a JSON string, and templates expect them parsed."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"A tool call in {name} must have a function with a name, not {brief(call)}.")
    arguments = function.get("arguments")
    for _ in range(2):  # some clients encode them twice
        arguments = _parsed(arguments, name) if isinstance(arguments, str) else arguments
    if not isinstance(arguments := arguments or {}, Mapping):
        raise RequestError(f"The arguments of a tool call in {name} must be a JSON object, not {brief(arguments)}.")
    flat = {"arguments": arguments} if function is call else {}
    return {"type": "function", **call, **flat, "function": {**function, "arguments": arguments}}


def _parsed(arguments: str, name: str) -> Any:
    """Of a call that the token limit has cut, as much as is there."""
    data = arguments.encode(errors="replace")
    account().reserve(structure_bytes(data))
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(arguments.strip() or "{}", strict=False)
    with contextlib.suppress(ValueError):
        from pydantic_core import from_json

        return from_json(data, allow_partial="trailing-strings")
    raise RequestError(f"The arguments of a tool call in {name} must be JSON.")
