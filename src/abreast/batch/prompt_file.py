"""The lines of ``abreast generate``, and what their fields are for."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.api.sampling_params import SamplingParams
from abreast.batch.defaults import reply_params
from abreast.batch.lines import Json, Line, read_lines
from abreast.core.errors import AbreastError, RequestError, brief, did_you_mean
from abreast.core.notices import notice
from abreast.options.foreign import SAMPLING_OPTIONS
from abreast.system.files import read_user_text

PROMPT_KEYS = {"prompt": str, "messages": list, "prompt_token_ids": list}
RESULT_KEYS = {"outputs", "num_prompt_tokens", "error"}
"""Dropped from a line, so that failed results can be run again."""
_SAMPLING_KEYS = {field.name for field in dataclasses.fields(SamplingParams)} | SAMPLING_OPTIONS.keys()
_SAMPLING_KEYS |= {"guided_decoding"}
_OWN_KEYS = {*_SAMPLING_KEYS, *PROMPT_KEYS, *RESULT_KEYS, "id"}
_WITHOUT_EFFECT = {"model", "stream", "stream_options", "return_token_ids", "return_tokens_as_token_ids"}
_REFUSED_BY_SERVER = {"functions", "function_call", "chat_template", "lora_request", "web_search_options"}
"""A reply that ignored one of these would be wrong. Others that it refuses, such as ``audio``, may be a user's data."""


def sampling_fields(fields: Json) -> Json:
    given = {key: value for key, value in fields.items() if key in _SAMPLING_KEYS and value is not None}
    if "guided_decoding" in given:
        given.setdefault("structured_outputs", given.pop("guided_decoding"))
    return given


def server_fields(fields: Json) -> Json:
    """Those that only the server's code understands."""
    given = {key: value for key, value in fields.items() if key not in _OWN_KEYS and value not in (None, "", [], {})}
    documents = given.get("documents")
    if not (isinstance(documents, list) and all(isinstance(each, dict) for each in documents)):
        given.pop("documents", None)  # a dataset's own column
    return {key: value for key, value in given.items() if key in _server_keys()}


@functools.cache
def _server_keys() -> set[str]:
    from abreast.server.protocol import ChatBody, CompletionBody  # pydantic is slow to import

    return {*ChatBody.model_fields, *CompletionBody.model_fields, *_REFUSED_BY_SERVER} - _WITHOUT_EFFECT


def read_prompt_file(path: Path, flags: Mapping[str, Any], raw: bool) -> list[Line]:
    def check(number: int, value: Any) -> Line:
        fields = _with_one_prompt(value)
        return Line(number, fields, _is_for_server(fields, flags, raw))

    lines = read_lines(read_user_text(path), str(path), '{"prompt": "Hello"}', check)
    for key in sorted({key for line in lines for key in _only_copied(line.fields)}):
        notice(f"the field {key!r} is only copied to the results.{did_you_mean(key, _working_keys() - {key})}")
    return lines


def _working_keys() -> set[str]:
    """Without those that are ignored or refused."""
    return (_SAMPLING_KEYS - SAMPLING_OPTIONS.keys()) | (_server_keys() - _REFUSED_BY_SERVER)


def _only_copied(fields: Json) -> set[str]:
    others = fields.keys() - _OWN_KEYS - server_fields(fields).keys()
    return {key for key in others if fields[key] or key not in _server_keys()}


def _with_one_prompt(value: Any) -> Json:
    fields = {"prompt": value} if isinstance(value, str) else value
    present = [key for key in PROMPT_KEYS if fields.get(key) is not None] if isinstance(fields, dict) else []
    if not present and isinstance(fields, dict) and fields.keys() >= {"custom_id", "body"}:
        raise RequestError("it is in OpenAI's batch format. Give the file to `abreast run-batch`.")
    if len(present) != 1:
        raise RequestError(f"it needs exactly one of {', '.join(PROMPT_KEYS)}, and is {brief(value)}.")
    prompt, kind = fields[present[0]], PROMPT_KEYS[present[0]]
    if not isinstance(prompt, kind) or not prompt:
        raise RequestError(f"{present[0]} must be a {'string' if kind is str else 'list'} that is not empty.")
    return dict(fields)


def _is_for_server(fields: Json, flags: Mapping[str, Any], raw: bool) -> bool:
    """A line is, if it has the server's fields, tool calls to render, or a value that only the server takes."""
    refusal = None
    try:
        reply_params({}, {**flags, **sampling_fields(fields)})
    except AbreastError as error:
        refusal = error
    asks = server_fields(fields) or fields.get("use_beam_search")
    if not (asks or refusal or any(map(_is_tool_use, fields.get("messages") or ()))):
        return False
    from abreast.batch.prompt_bodies import check_line  # it imports FastAPI

    try:
        check_line(fields, flags, raw)
    except AbreastError:
        if asks:
            raise
        if refusal:
            raise refusal from None
        return False
    return True


def _is_tool_use(message: Any) -> bool:
    return isinstance(message, dict) and (message.get("role") == "tool" or bool(message.get("tool_calls")))


def conversation(fields: Json, as_chat: bool, system: str | None) -> list[Any] | None:
    """None for a prompt that is continued as it is."""
    messages: list[Any] | None = fields.get("messages")
    if as_chat and fields.get("prompt") is not None:
        messages = [{"role": "user", "content": fields["prompt"]}]
    if system and messages is None:
        raise RequestError("--system cannot be added to prompt_token_ids. Give messages, or leave it out.")
    if system and messages and not (isinstance(messages[0], dict) and messages[0].get("role") == "system"):
        return [{"role": "system", "content": system}, *messages]
    return messages
