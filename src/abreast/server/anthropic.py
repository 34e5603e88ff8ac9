"""Anthropic's ``/v1/messages``, and its ``count_tokens``."""

import contextlib
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from starlette.responses import Response

from abreast.core.errors import RequestError, brief
from abreast.server import chat, tokens
from abreast.server.encoding import json_response
from abreast.server.errors import ApiError, validated
from abreast.server.events import Reply, named_event, parsed_arguments
from abreast.server.extra_fields import refuse
from abreast.server.protocol import Body, ChatBody, Json, ModelBody, Stop, within_parts
from abreast.server.replies import streamed
from abreast.server.service import Service
from abreast.server.settings import MAX_MESSAGES, MAX_STOPS, MAX_TOOLS
from abreast.text.chat.events import Call, Event, joined
from abreast.text.messages import ONLY_TEXT, merging

_FIELDS = {"stop": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}
_SIGNATURE = "unsigned"
"""It is never checked. Some clients send reasoning back as such only if it has one."""
_BILLING = "x-anthropic-billing-header"
"""Claude Code begins its system prompt with this. It changes each time, and so would defeat the prefix cache."""


class Block(Body):
    type: str
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: "str | Annotated[list[Block], Field(fail_fast=True)] | None" = None
    is_error: bool | None = None
    source: Any = None


Blocks = Annotated[list[Block], Field(fail_fast=True)]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Blocks


class Tool(Body):
    type: str | None = None
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountBody(ModelBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | Blocks | None = None
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_control: Any = None
    context_management: Any = None

    @model_validator(mode="before")
    @classmethod
    def _counted(cls, body: Any) -> Any:
        return within_parts(body, "messages")


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)
    stream: bool | None = None
    stop_sequences: list[Stop] | None = Field(None, max_length=MAX_STOPS)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None


def _text(content: str | list[Block] | None, name: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for block in content:
        if block.type == "tool_reference":  # of a search for tools, which the model is shown anyway
            texts.append(str((block.model_extra or {}).get("tool_name", "")))
            continue
        is_plain = block.type == "document" and isinstance(block.source, dict) and block.source.get("type") == "text"
        if not (block.type == "text" or is_plain):
            raise RequestError(f"{name} has the block {brief(block.type)}, {ONLY_TEXT} Remove that block.")
        texts.append(str(block.source.get("data", "")) if is_plain else block.text)
    return "\n".join(texts)


def _messages(message: Message, name: str) -> Iterator[Json]:
    blocks = [Block(type="text", text=message.content)] if isinstance(message.content, str) else message.content
    own = ("tool_use", "thinking", "redacted_thinking") if message.role == "assistant" else ("tool_result",)
    found = {kind: [it for it in blocks if it.type == kind] for kind in own}
    text = _text([it for it in blocks if it.type not in own], name)
    if message.role == "assistant":
        calls = [{"id": it.id, "function": {"name": it.name, "arguments": it.input}} for it in found["tool_use"]]
        thought = "\n".join(it.thinking for it in found["thinking"])
        yield {"role": "assistant", "content": text, "reasoning_content": thought or None, "tool_calls": calls}
        return
    for result in found["tool_result"]:
        content = ("Error: " if result.is_error else "") + _text(result.content, name)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if text or not found["tool_result"]:
        yield {"role": "user", "content": text}  # a later system message too, since many templates refuse one


def _tool(tool: Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise ApiError(f"The tool {brief(tool.name)} is one of Anthropic's own. Give only tools with an input_schema.")
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"function": function | {"strict": tool.strict}}


def _chat_body(body: CountBody) -> ChatBody:
    system = body.system
    system = [it for it in system if not it.text.startswith(_BILLING)] if isinstance(system, list) else system
    messages: list[Json] = [{"role": "system", "content": _text(system, "system")}] if system else []
    messages += [it for index, message in enumerate(body.messages) for it in _messages(message, f"messages[{index}]")]
    fields = body.model_dump(include={"model", "max_tokens", "temperature", "top_p", "top_k", "seed"})
    fields |= {"messages": merging(messages, "user"), "tools": [*map(_tool, body.tools or ())]}
    last = messages[-1]
    fields["continue_final_message"] = last["role"] == "assistant" and not last["tool_calls"]
    if choice := body.tool_choice:
        named = {"type": "function", "function": {"name": choice.name}}
        fields["tool_choice"] = {"any": "required", "tool": named}.get(choice.type, choice.type)
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    config, thinking = body.output_config or OutputConfig(), body.thinking
    if form := config.format or body.output_format:
        fields["guided_json"] = form.schema_
    fields["reasoning_effort"] = "none" if thinking and thinking.type == "disabled" else config.effort
    switch = {"enable_thinking": True} if thinking and thinking.type != "disabled" else {}
    fields["chat_template_kwargs"] = switch | (body.chat_template_kwargs or {})
    fields["thinking_token_budget"] = thinking and thinking.budget_tokens
    return validated(ChatBody, fields | {"stop": body.stop_sequences if isinstance(body, MessagesBody) else None})


async def count_tokens(service: Service, body: CountBody) -> Response:
    service.check(body)

    def work() -> int:
        own = _chat_body(body)
        prompt, _ = service.engine.admission.chats.prompt(chat.chat_of(service, own, tool_choice=own.tool_choice))
        return len(tokens.encoded(service, prompt, False, "messages"))

    return json_response({"input_tokens": await service.prepare(work, "messages")})


async def create(service: Service, body: MessagesBody, cleanup: contextlib.ExitStack) -> Response:
    model, _ = service.check(body)
    refuse(body.model_extra, {"mcp_servers": "the server calls no tool itself. Give them as tools"})
    reply = await Reply.start(
        service, lambda: chat.request_of(service, _chat_body(body)), _FIELDS, bool(body.stream), cleanup
    )
    reply.request.id = f"msg_{uuid.uuid4().hex}"
    head = {"id": reply.request.id, "type": "message", "role": "assistant", "model": model}
    if body.stream:
        return streamed(_stream(reply, head))
    parts = joined(await reply.whole())
    content = (
        [_block(reply, Event("reasoning")) | {"thinking": parts.reasoning, "signature": _SIGNATURE}]
        if parts.reasoning
        else []
    )
    content += [{"type": "text", "text": parts.text}] if parts.text or not (content or parts.calls) else []
    content += [_tool_use(reply, call) for call in parts.calls]
    return json_response(head | {"content": content, **_ending(reply), "usage": _usage(reply)})


def _tool_use(reply: Reply, call: Call) -> Json:
    return {"type": "tool_use", "id": reply.shape.new_id("toolu_"), "name": call.name, "input": parsed_arguments(call)}


def _block(reply: Reply, event: Event) -> Json:
    """The empty one that this event begins."""
    if event.kind == "call":
        return _tool_use(reply, Call(event.text))
    return (
        {"type": "text", "text": ""} if event.kind == "text" else {"type": "thinking", "thinking": "", "signature": ""}
    )


def _ending(reply: Reply) -> Json:
    reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
    reason = reasons.get(reply.finish_reason, "stop_sequence" if reply.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": reply.stop_string if reason == "stop_sequence" else None}


def _usage(reply: Reply) -> Json:
    return {"input_tokens": reply.request.prompt_length, "output_tokens": reply.request.generated}


_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


async def _stream(reply: Reply, head: Json) -> AsyncIterator[bytes]:
    index, current = -1, None

    def formatted(event: Event | None) -> Iterator[Json]:
        """None is the end."""
        nonlocal index, current
        begins = event is None or event.kind == "call" or event.kind not in (current, "arguments", "called")
        if begins and current == "reasoning":
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": signed}
        if begins and current:
            yield {"type": "content_block_stop", "index": index}
        if begins and event:
            index, current = index + 1, event.kind
            yield {"type": "content_block_start", "index": index, "content_block": _block(reply, event)}
        if event and event.text and event.kind in _DELTAS:
            kind, key = _DELTAS[event.kind]
            yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: event.text}}

    usage = _usage(reply) | {"output_tokens": 0}
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    yield named_event({"type": "message_start", "message": head | empty})
    try:
        async for events in reply.events():
            written = [it for event in events for it in formatted(event)] if events else [{"type": "ping"}]
            yield b"".join(map(named_event, written))
    except ApiError as error:
        yield named_event(error.anthropic_body())
        return
    ending = [*(() if current else formatted(Event("text"))), *formatted(None)]
    ending += [{"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}, {"type": "message_stop"}]
    yield b"".join(map(named_event, ending))
