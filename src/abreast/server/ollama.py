"""Ollama's ``/api/chat`` and ``/api/generate``."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import datetime, timezone
from typing import Any, Literal

from pydantic import Field
from starlette.responses import Response

from abreast.engine.request import Request
from abreast.server import chat, sampling
from abreast.server.encoding import encode, json_response
from abreast.server.errors import ApiError, validated
from abreast.server.events import Reply, parsed_arguments
from abreast.server.extra_fields import refuse
from abreast.server.protocol import Body, ChatBody, ChatMessage, Generation, Json, ModelBody, Tool
from abreast.server.replies import streamed
from abreast.server.service import Service
from abreast.server.settings import MAX_MESSAGES, MAX_TOOLS
from abreast.text.chat.events import Call, Event
from abreast.text.messages import merging

_RENAMED = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_SAME = ("temperature", "top_k", "top_p", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty")
_REFUSED = {
    "suffix": "the model only continues a text",
    "template": "the server's own is used; send the whole prompt with raw: true",
    "context": "use /api/chat",
    "images": "the model reads only text",
    "logprobs": "use /v1/chat/completions",
}


class Options(Body):
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: list[str] | None = Field(None, fail_fast=True)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    num_predict: int | None = None


class OllamaBody(ModelBody):
    options: Options | None = None
    keep_alive: float | str | None = None


class Generating(OllamaBody):
    stream: bool | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None


class OllamaMessage(ChatMessage):
    tool_name: str | None = None


class OllamaChatBody(Generating):
    messages: list[OllamaMessage] | None = Field(None, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)


class GenerateBody(Generating):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


def nanoseconds(start: float, end: float) -> int:
    return max(1, int(1e9 * (end - start)))


def _fields(body: Generating) -> Json:
    """As a chat's body has them."""
    options = body.options.model_dump(include={*_SAME, *_RENAMED}) if body.options else {}
    fields: Json = {_RENAMED.get(name, name): value for name, value in options.items()} | {"model": body.model}
    if (fields.get("max_tokens") or 0) <= 0:
        fields["max_tokens"] = None
    if body.format or body.format == {}:
        fields["structured_outputs"] = (
            {"json": body.format} if body.format not in ("json", {}) else {"json_object": True}
        )
    return fields


def _chat_request(service: Service, body: Generating, messages: list[Json], **more: Any) -> Request:
    switch = {"enable_thinking": True} if body.think is True else None
    effort = "none" if body.think is False else body.think if isinstance(body.think, str) else None
    last = messages[-1]
    more |= {"reasoning_effort": effort, "chat_template_kwargs": switch, "messages": messages}
    more["continue_final_message"] = last["role"] == "assistant" and not last.get("tool_calls")
    return chat.request_of(service, validated(ChatBody, _fields(body) | more))


async def create_chat(service: Service, body: OllamaChatBody, cleanup: contextlib.ExitStack) -> Response:
    def make() -> Request:
        messages = [it.model_dump(exclude_none=True) for it in body.messages or ()]
        for message in messages:
            message["role"] = message["role"].lower()
            message.setdefault("content", "")
            if name := message.pop("tool_name", None):
                message["name"] = name
            for call in message.get("tool_calls", ()):
                call["function"].pop("index", None)
        return _chat_request(
            service, body, merging(messages, "user", "system"), tools=[it.model_dump() for it in body.tools or ()]
        )

    def chunk(text: str, thought: str, calls: list[Json]) -> Json:
        more = {key: it for key, it in (("thinking", thought), ("tool_calls", calls)) if it}
        return {"message": {"role": "assistant", "content": text, **more}}

    return await _answer(service, body, make if body.messages else None, chunk, cleanup)


async def generate(service: Service, body: GenerateBody, cleanup: contextlib.ExitStack) -> Response:
    def make() -> Request:
        admission = service.engine.admission
        if not (body.raw or (admission.tokenizer.templates.fault and not body.system)):
            system = [{"role": "system", "content": body.system}] if body.system else []
            return _chat_request(service, body, [*system, {"role": "user", "content": body.prompt}])
        own = validated(Generation, _fields(body))
        constraint = sampling.constraint(own)
        params = service.sampling_params(own, structured_outputs=constraint and constraint[1])
        request = admission.request(*admission.ready(body.prompt, params))
        request.use_adapter(service.adapter_of(body.model))
        return request

    def chunk(text: str, thought: str, calls: list[Json]) -> Json:
        return {"response": text} | ({"thinking": thought} if thought else {})

    return await _answer(service, body, make if body.prompt else None, chunk, cleanup)


async def _answer(
    service: Service,
    body: Generating,
    make: Callable[[], Request] | None,
    chunk: Callable[[str, str, list[Json]], Json],
    cleanup: contextlib.ExitStack,
) -> Response:
    """With nothing to answer, a request only loads the model."""
    refuse(body.model_extra, _REFUSED)
    (model, _), arrived, streams = service.check(body), time.monotonic(), body.stream is not False
    unknown = (body.options and body.options.model_extra) or ()
    service.extra_fields.check({f"options.{name}": None for name in unknown})

    def whole(fields: Json, done: bool) -> Json:
        return {"model": model, "created_at": timestamp(time.time()), **fields, "done": done}

    if make is None:
        unloads = body.keep_alive in (0, "0", "0s", "0m")
        if service.load and not unloads:
            await service.load()
        return json_response(whole(chunk("", "", []), True) | {"done_reason": "unload" if unloads else "load"})
    reply = await Reply.start(service, make, {}, streams, cleanup)
    parts = _Parts(reply)

    def last(fields: Json) -> Json:
        request, end = reply.request, time.monotonic()
        return whole(fields, True) | {
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(arrived, end),
            "load_duration": nanoseconds(arrived, reply.began),
            "prompt_eval_count": request.prompt_length,
            "prompt_eval_duration": nanoseconds(reply.began, reply.first_token),
            "eval_count": request.generated,
            "eval_duration": nanoseconds(reply.first_token, end),
        }

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for events in reply.events():
                if any(new := parts.add(events)) or not events:
                    yield encode(whole(chunk(*new), False)) + b"\n"
            yield encode(last(chunk("", "", []))) + b"\n"
        except ApiError as error:
            yield encode({"error": str(error)}) + b"\n"

    if streams:
        return streamed(lines(), "application/x-ndjson")
    return json_response(last(chunk(*parts.add(await reply.whole()))))


class _Parts:
    """Ollama sends a call only once it is whole, and so leaves out one that was cut."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._call, self._count = reply, Call(""), 0

    def add(self, events: Iterable[Event]) -> tuple[str, str, list[Json]]:
        """The new text, reasoning and calls."""
        texts, calls = {"text": "", "reasoning": ""}, []
        for kind, text in events:
            if kind == "call":
                self._call = Call(text, is_whole=True)
            elif kind == "arguments":
                self._call.arguments += text
            elif kind == "called":
                function = {"index": self._count, "name": self._call.name, "arguments": parsed_arguments(self._call)}
                calls.append({"id": self._reply.shape.new_id(), "function": function})
                self._count += 1
            else:
                texts[kind] += text
        return texts["text"], texts["reasoning"], calls
