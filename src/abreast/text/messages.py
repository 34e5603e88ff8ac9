"""Checks a conversation, and brings it to the form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from abreast.core.errors import RequestError, brief, did_you_mean
from abreast.system.reservations import account
from abreast.text.json_size import structure_bytes

_EXAMPLE = "{'role': 'user', 'content': 'Hello'}"
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython", "observation")
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
"""Some clients put these beside the content. A template would drop them without a word."""
_ONLY_TEXT = "but Abreast reads only text, even with a model that could take images, sound or video."


def alternating(texts: Sequence[str]) -> list[dict[str, str]]:
    """The messages of a conversation in which the user and the assistant alternate. The user begins."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def normalise(conversation: Any, template: str) -> list[dict[str, Any]]:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError(f"messages must be a list of dicts such as {_EXAMPLE}, not {brief(conversation)}.")
    return [_message(message, f"messages[{index}]", template) for index, message in enumerate(conversation)]


def _message(message: Any, name: str, template: str) -> dict[str, Any]:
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
        raise RequestError(f"{name} has {key!r}, {_ONLY_TEXT} Remove it.")
    if role == "developer" and "developer" not in template:
        result["role"] = "system"
    content = message.get("content")
    if isinstance(content, list | tuple):
        content = "\n".join(_text_of(part, name) for part in content)
    elif content is None and role == "assistant":
        content = ""
    if not isinstance(content, str):
        raise RequestError(f"The content of {name} must be a string or a list of text parts, not {brief(content)}.")
    if isinstance(message.get("tool_calls"), list):
        result["tool_calls"] = [_tool_call(call, name) for call in message["tool_calls"]]
    return result | {"content": content}


def _text_of(part: Any, name: str) -> str:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type", "text") == "text" else part
    if not isinstance(text, str):
        kind = (part.get("type") or next(iter(part), None)) if isinstance(part, Mapping) else part
        raise RequestError(f"{name} has the part {brief(kind)}, {_ONLY_TEXT} Remove that part.")
    return text


def _tool_call(call: Any, name: str) -> Any:
    """OpenAI's clients give the arguments as a JSON string, and templates expect them parsed."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), str):
        return call
    account().reserve(structure_bytes(function["arguments"].encode(errors="replace")))
    try:
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    except (ValueError, RecursionError):
        raise RequestError(f"The arguments of a tool call in {name} must be JSON.") from None
