"""OpenAI's ``/v1/responses``: from its items to a chat."""

import contextlib
import time
import uuid
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from abreast.core.errors import RequestError, brief
from abreast.engine.request import Request
from abreast.server import chat
from abreast.server.encoding import encode
from abreast.server.errors import ApiError, json_response, validated
from abreast.server.events import Reply
from abreast.server.protocol import Body, ChatBody, Json, ModelBody
from abreast.server.replies import streamed
from abreast.server.response_events import ResponseWriter
from abreast.server.response_store import ResponseStore
from abreast.server.service import Service
from abreast.server.settings import MAX_MESSAGES, MAX_TOOLS
from abreast.text.messages import ONLY_TEXT

_FIELDS = {"messages": "input", "max_tokens": "max_output_tokens", "schema": "text.format", "json": "text.format"}
_REFUSED = {
    "background": "use stream, or wait for the reply",
    "conversation": "use previous_response_id",
    "prompt": "the server stores no prompts, so use instructions",
    "top_logprobs": "use /v1/chat/completions",
}
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed", "stop", "repetition_penalty", "presence_penalty"}
_SAMPLING |= {"frequency_penalty", "logit_bias", "ignore_eos", "thinking_token_budget", "chat_template_kwargs"}
"""vLLM takes these here too. A chat's body checks them."""


class Part(Body):
    type: str
    text: str | None = None
    refusal: str | None = None


Content = str | Annotated[list[Part], Field(fail_fast=True)] | None


class Item(Body):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content = None


class FunctionTool(Body):
    type: str
    name: str | None = Field(None, min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class TextConfig(Body):
    format: TextFormat | None = None


class Reasoning(Body):
    effort: str | None = None


class Choice(Body):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)


class ResponsesBody(ModelBody):
    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    tools: list[FunctionTool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Choice | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    metadata: dict[str, str] | None = Field(None, max_length=16)
    include: list[str] | None = Field(None, max_length=64)
    truncation: Literal["auto", "disabled"] | None = None


def _text(content: Content, name: str) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.text is None and part.refusal is None:
            raise RequestError(f"{name} has the part {brief(part.type)}, {ONLY_TEXT} Remove that part.")
    return "\n".join(part.text or part.refusal or "" for part in content)


def _messages(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    """The items of one reply are one message. So are the system's at the start, since many templates take only one."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        kind, name = item.type or "message", f"input[{index}]"
        last: Json = messages[-1] if messages else {"role": None}
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output, name)})
        elif kind in ("reasoning", "function_call") or (kind, item.role) == ("message", "assistant"):
            has_answered = last["role"] == "assistant" and (last["content"] or last["tool_calls"])
            if last["role"] != "assistant" or (kind == "reasoning" and has_answered):
                messages.append(last := {"role": "assistant", "content": "", "tool_calls": []})
            if kind == "function_call":
                function = {"name": item.name or "", "arguments": item.arguments or ""}
                last["tool_calls"].append({"id": item.call_id, "function": function})
            else:
                key = "content" if kind == "message" else "reasoning_content"
                last[key] = "\n".join(filter(None, (last.get(key), _text(item.content or item.summary, name))))
        elif kind != "message":
            raise RequestError(f"{name} has the type {brief(kind)}. Give messages, reasoning, and functions' items.")
        elif item.role in ("system", "developer") and len(messages) <= 1 and last["role"] in (None, "system"):
            texts = last.get("content"), _text(item.content, name)
            messages = [{"role": "system", "content": "\n\n".join(filter(None, texts))}]
        elif item.role in ("user", "system", "developer"):
            messages.append({"role": "user", "content": _text(item.content, name)})
        else:
            raise RequestError(f"{name} has the role {brief(item.role)}. Use user, assistant, system or developer.")
    if not messages:
        raise RequestError("input is empty. Give a text, or a list of items.")
    return messages


def _chat_body(body: ResponsesBody, items: Iterable[Item]) -> ChatBody:
    tools, choice = body.tools or [], body.tool_choice
    for index, tool in enumerate(tools):
        if tool.type != "function" or not tool.name:
            fault = (
                "no name. Add it" if tool.type == "function" else f"the type {brief(tool.type)}. Give only functions"
            )
            raise ApiError(f"tools[{index}] has {fault}.", "tools")
    fields = body.model_dump(include={"model", "parallel_tool_calls", *_SAMPLING})
    fields["tool_choice"] = choice
    if isinstance(choice, Choice) and choice.type == "function":
        fields["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
    elif isinstance(choice, Choice):
        tools, fields["tool_choice"] = [it for it in tools if it.name in {it.name for it in choice.tools}], choice.mode
    fields["tools"] = [
        {"function": it.model_dump(include={"name", "description", "parameters", "strict"})} for it in tools
    ]
    if form := body.text and body.text.format:
        if form.type == "json_schema" and form.schema_ is None:
            raise ApiError("text.format has no schema. Add it.", "text.format.schema")
        fields["response_format"] = {"type": form.type, "json_schema": {"schema": form.schema_}}
    fields |= {"max_tokens": body.max_output_tokens, "reasoning_effort": body.reasoning and body.reasoning.effort}
    return validated(ChatBody, fields | {"messages": _messages(body.instructions, items)})


def _echo(body: ResponsesBody) -> Json:
    """The request's settings, which a response repeats."""
    names = {"instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p"}
    given = body.model_dump(by_alias=True, exclude_unset=True, include={"tools", "tool_choice", "text", "reasoning"})
    defaults: Json = {"tools": [], "tool_choice": "auto", "text": {"format": {"type": "text"}}, "reasoning": None}
    switches = {"parallel_tool_calls": body.parallel_tool_calls is not False, "store": body.store is not False}
    fixed = {"metadata": body.metadata or {}, "truncation": "disabled", "background": False}
    return body.model_dump(include=names) | defaults | {key: it for key, it in given.items() if it} | switches | fixed


async def create(
    service: Service, store: ResponseStore, body: ResponsesBody, cleanup: contextlib.ExitStack
) -> Response:
    extra = body.model_extra or {}
    for name in sorted(_REFUSED.keys() & {name for name, value in extra.items() if value}):
        raise ApiError(f"{name} is not supported: {_REFUSED[name]}.", name)
    model, _ = service.check(body, known=_SAMPLING)
    name, conversation = f"resp_{uuid.uuid4().hex}", list[Json]()
    head = {"id": name, "object": "response", "created_at": int(time.time()), "model": model}

    def make() -> Request:
        given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        earlier = store.conversation(body.previous_response_id) if body.previous_response_id else []
        items = [*map(Item.model_validate, earlier), *(_resolved(store, it) for it in given)]
        conversation.extend(it.model_dump(exclude_none=True) for it in items if body.store is not False)
        head.update(_echo(body))
        try:
            encode([head, conversation])
        except ValueError:
            raise RequestError("The request holds NaN or Infinity, which are not JSON. Remove them.") from None
        request = chat.request_of(service, _chat_body(body, items))
        request.id = name
        return request

    reply = await Reply.start(service, make, _FIELDS, bool(body.stream), cleanup)
    writer = ResponseWriter(reply, head, lambda it: None if body.store is False else store.keep(it, conversation))
    return streamed(writer.stream()) if body.stream else json_response(await writer.whole())


def _resolved(store: ResponseStore, item: Item) -> Item:
    is_reference = item.type == "item_reference" or (item.type is None and item.role is None and item.id)
    return Item.model_validate(store.item(item.id or "")) if is_reference else item
