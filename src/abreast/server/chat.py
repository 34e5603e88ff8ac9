"""``/v1/chat/completions``. Its body is also the one request type, into which the other APIs translate theirs."""

from dataclasses import dataclass
from typing import Any

from abreast.core.errors import brief
from abreast.engine.cursor import Delta
from abreast.engine.request import Request
from abreast.server import logprobs, sampling
from abreast.server.errors import ApiError
from abreast.server.protocol import ChatBody, Conversation, Json
from abreast.server.replies import ChoiceFormatter, Job
from abreast.server.service import Service
from abreast.text.chat.request import Chat
from abreast.text.messages import RESERVED_VARIABLES


def chat_of(service: Service, body: Conversation, **more: Any) -> Chat:
    config, variables = service.config, body.chat_template_kwargs or {}
    for name in variables.keys() & {*RESERVED_VARIABLES, "self", "conversation"}:
        raise ApiError(f"chat_template_kwargs may not set {brief(name)}. Leave it out.", "chat_template_kwargs")
    defaults = dict(config.default_chat_template_kwargs or {})
    for name in () if body.reasoning_effort is None else ("reasoning_effort", "enable_thinking", "thinking"):
        defaults.pop(name, None)
    continues = bool(body.continue_final_message)
    return Chat(
        [message.model_dump(exclude_none=True) for message in body.messages],
        [tool.model_dump(exclude_none=True) for tool in body.tools or ()],
        add_generation_prompt=not continues if body.add_generation_prompt is None else body.add_generation_prompt,
        continue_final_message=continues,
        variables=defaults | body.model_dump(include={"documents"}, exclude_none=True) | variables,
        reasoning_effort=body.reasoning_effort,
        tool_parser=config.tool_call_parser,
        reasoning_parser=config.reasoning_parser,
        in_parts=True,
        **more,
    )


def request_of(service: Service, body: ChatBody) -> Request:
    """Not for the event loop."""
    admission, constraint = service.engine.admission, sampling.constraint(body)
    admission.require("generate")
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs: true. Set that.", "top_logprobs")
    calling: Json = {"tool_choice": body.tool_choice, "parallel_tool_calls": body.parallel_tool_calls is not False}
    chat = chat_of(service, body, add_special_tokens=bool(body.add_special_tokens), **calling)
    top = body.top_logprobs or 0 if body.logprobs else None
    params = service.sampling_params(body, logprobs=top, structured_outputs=constraint and constraint[1])
    ready = admission.ready(chat, params, beams=bool(body.use_beam_search))
    search = sampling.beam_search(body, ready.params, service.config)
    request = admission.beam_request(ready, search) if search else admission.request(*ready)
    request.use_adapter(service.adapter_of(body.model))
    return request


async def prepare(service: Service, body: ChatBody) -> Job:
    model, _ = service.check(body)

    def work() -> Job:
        request, last = request_of(service, body), body.messages[-1]
        role = last.role if body.continue_final_message else service.config.response_role
        echo = last.content if body.echo and last.role == role and isinstance(last.content, str) else ""
        formatters = [_Formatter(index, request, it, body, role, echo) for index, it in enumerate(request.choices)]
        return Job("chat.completion", model, body, [request], formatters)

    fields = sampling.field_names(body, sampling.constraint(body)) | {"logprobs": "top_logprobs"}
    return await service.prepare(work, "messages", fields)


@dataclass
class _Formatter(ChoiceFormatter):
    body: ChatBody
    role: str
    echo: str
    """The last message, if the reply is to repeat it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.request.shape
        self._shape, self._calls = self.request.shape, 0
        self._parser = self._shape.parser()

    def first_chunk(self) -> Json:
        delta = {"role": self.role, "content": self.echo}
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def format(self, update: Delta) -> Json | None:
        body, delta = self.body, self._delta(update)
        if not (delta or update.finish_reason or update.records is not None or body.return_token_ids):
            return None
        if body.stream:
            entry = self._entry(update, delta=delta, logprobs=None)
        else:
            content = self.echo + delta.get("content", "") or (None if self._calls else "")
            entry = self._entry(update, message={"role": self.role, **delta, "content": content}, logprobs=None)
        if update.records is not None:
            entry["logprobs"] = logprobs.for_chat(update.records, self.request.params.logprobs or 0, self._name_of)
        if update.finish_reason == "stop" and self._parser.has_called:
            entry["finish_reason"] = "tool_calls"
        return entry

    def _delta(self, update: Delta) -> Json:
        delta, calls = Json(), list[Json]()
        for kind, text in self._parser.feed(update.text, update.finish_reason):
            if kind == "text":
                delta["content"] = delta.get("content", "") + text
            elif kind == "reasoning" and self.body.include_reasoning is not False:
                delta |= dict.fromkeys(("reasoning_content", "reasoning"), delta.get("reasoning", "") + text)
            elif kind == "call":
                self._calls += 1
                function = {"name": text, "arguments": ""}
                calls.append(self._place() | {"id": self._shape.new_id(), "type": "function", "function": function})
            elif kind == "arguments":
                calls = calls or [self._place() | {"function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        return delta | {"tool_calls": calls} if calls else delta

    def _place(self) -> Json:
        return {"index": self._calls - 1} if self.body.stream else {}
