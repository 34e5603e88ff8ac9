"""From a request's messages and tools to a prompt."""

import inspect
from typing import Any

from abreast.core.errors import brief
from abreast.server.errors import ApiError
from abreast.server.protocol import Conversation
from abreast.server.service import Service
from abreast.text import tool_formats
from abreast.text.messages import normalise
from abreast.text.template import ChatTemplates

_RENDER = inspect.getfullargspec(ChatTemplates.render)
_RESERVED = {"messages", *_RENDER.args, *_RENDER.kwonlyargs}


def tool_format(service: Service) -> tool_formats.ToolFormat | None:
    template = service.engine.admission.tokenizer.templates.source(with_tools=True)
    return tool_formats.FORMATS.get(service.config.tool_call_parser) or tool_formats.format_of(template)


def render(service: Service, body: Conversation, with_tools: bool = True) -> str:
    templates, variables = service.engine.admission.tokenizer.templates, body.chat_template_kwargs or {}
    for name in variables.keys() & _RESERVED:
        raise ApiError(f"chat_template_kwargs may not set {brief(name)}. Leave it out.", "chat_template_kwargs")
    messages: Any = [message.model_dump(exclude_none=True) for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools or () if with_tools]
    template = templates.source(bool(tools))
    uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
    if uses_tools and not tool_formats.shows_tools(template):
        form = tool_format(service) or tool_formats.HERMES
        messages = tool_formats.with_tools_as_text(normalise(messages, template), tools, form)
    continues = bool(body.continue_final_message)
    options = body.model_dump(include={"documents", "reasoning_effort"}, exclude_none=True) | variables
    return templates.render(
        messages,
        add_generation_prompt=not continues if body.add_generation_prompt is None else body.add_generation_prompt,
        continue_final_message=continues,
        tools=tools or None,
        **options,
    )
