"""``/v1/chat/completions``"""

import uuid
from dataclasses import dataclass

from abreast.core.errors import brief
from abreast.engine.cursor import Delta
from abreast.server import conversation, logprobs, sampling
from abreast.server.errors import ApiError
from abreast.server.protocol import ChatBody, Function, Json
from abreast.server.replies import ChoiceFormatter, Job
from abreast.server.service import Service
from abreast.text import reasoning, tool_formats
from abreast.text.guide import Thinking
from abreast.text.tokenizer import Tokenizer
from abreast.text.tool_calls import CallPart, ToolCalls


async def prepare(service: Service, body: ChatBody) -> Job:
    (model, adapter), constraint = service.check(body), sampling.constraint(body)
    functions, forced = _offered_tools(body)
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs: true. Set that.", "top_logprobs")
    if forced and constraint:
        raise ApiError(f"tool_choice asks for a call, which rules out {constraint[0]}. Leave out one.", "tool_choice")

    def work() -> Job:
        admission = service.engine.admission
        tokenizer, text = admission.tokenizer, conversation.render(service, body, with_tools=bool(functions))
        form = conversation.tool_format(service) if functions and not constraint else None
        more: Json = {"logprobs": body.top_logprobs or 0 if body.logprobs else None}
        more["structured_outputs"] = constraint and constraint[1]
        if forced:
            form, several = form or tool_formats.HERMES, forced == "required" and body.parallel_tool_calls is not False
            listed = [function.model_dump() for function in functions if forced in ("required", function)]
            more["structured_outputs"] = {"grammar": tool_formats.call_grammar(listed, form, several, tokenizer)}
        elif functions and not constraint and form is None:
            raise ApiError(
                "This model writes tool calls in a form that cannot be read, so tool_choice cannot be auto. Use "
                "required or a name, or start the server with a --chat-template for hermes or llama3_json.",
                "tool_choice",
            )
        params = service.sampling_params(body, **more)
        search = sampling.beam_search(body, params, service.config)
        ids = admission.encode(text, params, bool(body.add_special_tokens))
        ready = admission.prompt_ids({"prompt": text, "prompt_token_ids": ids}, params)
        thinks = service.config.reasoning_parser == "think"
        thinking = _thinking(tokenizer, text) if thinks and params.structured_outputs else None
        request = (
            admission.beam_request(*ready, params, search) if search else admission.request(*ready, params, thinking)
        )
        request.use_adapter(adapter)

        last, thinks = body.messages[-1], thinks and (thinking is not None or not params.structured_outputs)
        role = last.role if body.continue_final_message else service.config.response_role
        echo = last.content if body.echo and last.role == role and isinstance(last.content, str) else ""
        formatters = []
        for index, choice in enumerate(request.choices):
            thoughts = reasoning.Reasoning(reasoning.is_open(text)) if thinks else None
            calls = ToolCalls(form, [function.name for function in functions]) if form else None
            formatters.append(_Formatter(index, request, choice, body, role, echo, thoughts, calls))
        return Job("chat.completion", model, body, [request], formatters)

    fields = sampling.field_names(body, ("tools", None) if forced else constraint) | {"logprobs": "top_logprobs"}
    return await service.prepare(work, "messages", fields)


def _offered_tools(body: ChatBody) -> tuple[list[Function], Function | str | None]:
    """The tools that the model is shown, and what it must call: one of them, any ("required"), or nothing."""
    functions, choice = [tool.function for tool in body.tools or ()], body.tool_choice
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else functions, None
    if not functions:
        raise ApiError("tool_choice asks for a call, and there are no tools. Add them.", "tool_choice")
    match choice:
        case "required":
            return functions, "required"
        case {"function": {"name": name}}:
            for function in functions:
                if function.name == name:
                    return functions, function
            raise ApiError(f"tool_choice names {brief(name)}, which is not among the tools. Add it.", "tool_choice")
    form = '{"type": "function", "function": {"name": ...}}'
    raise ApiError(f"tool_choice must be auto, none, required or {form}, not {brief(choice)}.", "tool_choice")


def _thinking(tokenizer: Tokenizer, prompt: str) -> Thinking | None:
    """Lets a model with <think> tokens reason before a grammar applies, unless its template has closed the block."""
    ids = [tokenizer.encode(marker, False) for marker in (reasoning.OPENER, reasoning.CLOSER)]
    if any(len(each) != 1 for each in ids) or prompt.rstrip().endswith(reasoning.CLOSER):
        return None
    return Thinking(ids[0][0], ids[1][0], reasoning.is_open(prompt))


@dataclass
class _Formatter(ChoiceFormatter):
    body: ChatBody
    role: str
    echo: str
    """The last message, if the reply is to repeat it."""
    thoughts: reasoning.Reasoning | None
    calls: ToolCalls | None

    def first_chunk(self) -> Json:
        delta = {"role": self.role, "content": self.echo}
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def format(self, update: Delta) -> Json | None:
        last, body = update.finish_reason is not None, self.body
        thought, text = self.thoughts.feed(update.text, last) if self.thoughts else ("", update.text)
        text, parts = self.calls.feed(text, last) if self.calls else (text, [])
        calls = [self._call(part) for part in parts if part.call == 0 or body.parallel_tool_calls is not False]
        delta: Json = {"content": text} if text else {}
        if thought and body.include_reasoning is not False:
            delta |= {"reasoning_content": thought, "reasoning": thought}
        if calls:
            delta["tool_calls"] = calls
        if not (delta or last or update.records is not None or body.return_token_ids):
            return None
        if body.stream:
            entry = self._entry(update, delta=delta, logprobs=None)
        else:
            content = self.echo + text or (None if calls else "")
            entry = self._entry(update, message={"role": self.role, **delta, "content": content}, logprobs=None)
        if update.records is not None:
            entry["logprobs"] = logprobs.for_chat(update.records, self.request.params.logprobs or 0, self._name_of)
        if update.finish_reason == "stop" and self.calls and self.calls.count:
            entry["finish_reason"] = "tool_calls"
        return entry

    def _call(self, part: CallPart) -> Json:
        place: Json = {"index": part.call} if self.body.stream else {}
        if part.name is None:
            return place | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        return place | {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
