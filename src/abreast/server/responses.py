"""OpenAI's ``/v1/responses``: from its items to a chat."""

import contextlib
import time
import uuid
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from starlette.responses import Response

from abreast.core.errors import RequestError, brief
from abreast.engine.request import Request
from abreast.server import chat
from abreast.server.encoding import encode, json_response
from abreast.server.errors import ApiError, validated
from abreast.server.events import Reply
from abreast.server.extra_fields import refuse
from abreast.server.protocol import Body, ChatBody, Json, ModelBody, within_parts
from abreast.server.replies import streamed
from abreast.server.response_events import ResponseWriter
from abreast.server.response_store import ResponseStore
from abreast.server.response_tools import Tool, Tools, flat_name
from abreast.server.service import Service
from abreast.server.settings import MAX_MESSAGES, MAX_TOOLS
from abreast.text.messages import ONLY_TEXT, merging

_FIELDS = {"messages": "input", "max_tokens": "max_output_tokens", "schema": "text.format", "json": "text.format"}
_REFUSED = {
    "background": "use stream, or wait for the reply",
    "conversation": "use previous_response_id",
    "prompt": "the server stores no prompts, so use instructions",
    "top_logprobs": "use /v1/chat/completions",
}
_CALLS = ("function_call", "custom_tool_call")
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
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class TextConfig(Body):
    format: TextFormat | None = None


class Reasoning(Body):
    effort: str | None = None


class Choice(Body):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)


class ResponsesBody(ModelBody):
    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    stream: bool | None = None
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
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

    @model_validator(mode="before")
    @classmethod
    def _counted(cls, body: Any) -> Any:
        return within_parts(body, "input")


def _text(content: Content, name: str) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.text is None and part.refusal is None:
            raise RequestError(f"{name} has the part {brief(part.type)}, {ONLY_TEXT} Remove that part.")
    return "\n".join(part.text or part.refusal or "" for part in content)


def _messages(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    """The items of one reply are one message. So are those of one role in a row, as many templates need."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        kind, name = item.type or "message", f"input[{index}]"
        last: Json = messages[-1] if messages else {"role": None}
        if kind in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output, name)})
        elif kind in ("reasoning", *_CALLS) or (kind, item.role) == ("message", "assistant"):
            has_answered = last["role"] == "assistant" and (last["content"] or last["tool_calls"])
            if last["role"] != "assistant" or (kind == "reasoning" and has_answered):
                messages.append(last := {"role": "assistant", "content": "", "tool_calls": []})
            if kind in _CALLS:
                arguments = (item.arguments or "") if item.input is None else {"input": item.input}
                function = {"name": flat_name(item.namespace, item.name or ""), "arguments": arguments}
                last["tool_calls"].append({"id": item.call_id, "function": function})
            else:
                key = "content" if kind == "message" else "reasoning_content"
                last[key] = "\n".join(filter(None, (last.get(key), _text(item.content or item.summary, name))))
        elif kind != "message":
            raise RequestError(f"{name} has the type {brief(kind)}. Give messages, reasoning, and functions' items.")
        elif item.role in ("user", "system", "developer"):
            role = "system" if item.role != "user" and last["role"] in (None, "system") else "user"
            messages.append({"role": role, "content": _text(item.content, name)})
        else:
            raise RequestError(f"{name} has the role {brief(item.role)}. Use user, assistant, system or developer.")
    if not messages:
        raise RequestError("input is empty. Give a text, or a list of items.")
    return merging(messages, "system", "user")


def _chat_body(body: ResponsesBody, tools: Tools, items: Iterable[Item]) -> ChatBody:
    fields, choice = body.model_dump(include={"model", "parallel_tool_calls", *_SAMPLING}), body.tool_choice
    fields |= {"tools": tools.functions, "tool_choice": choice}
    if isinstance(choice, Choice) and choice.type == "allowed_tools":
        fields["tool_choice"] = {"allowed_tools": {"mode": choice.mode, "tools": Tools(choice.tools).functions}}
    elif isinstance(choice, Choice):
        fields["tool_choice"] = {"type": "function", "function": {"name": choice.name}}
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
    refuse(body.model_extra, _REFUSED)
    model, _ = service.check(body, known=_SAMPLING)
    tools = Tools(body.tools or ())
    service.extra_fields.check(dict.fromkeys(f"tools.{it}" for it in tools.left_out))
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
        request = chat.request_of(service, _chat_body(body, tools, items))
        request.id = name
        return request

    reply = await Reply.start(service, make, _FIELDS, bool(body.stream), cleanup)
    writer = ResponseWriter(
        reply, head, tools, lambda it: None if body.store is False else store.keep(it, conversation)
    )
    return streamed(writer.stream()) if body.stream else json_response(await writer.whole())


def _resolved(store: ResponseStore, item: Item) -> Item:
    is_reference = item.type == "item_reference" or (item.type is None and item.role is None and item.id)
    return Item.model_validate(store.item(item.id or "")) if is_reference else item
