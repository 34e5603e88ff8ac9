"""A chat, as every API and the library ask for one, and the prompt that it becomes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from abreast.core.errors import RequestError, brief
from abreast.text.chat import history, known
from abreast.text.chat.formats import Markers
from abreast.text.chat.parser import Start
from abreast.text.chat.probe import Json
from abreast.text.chat.style import Style
from abreast.text.messages import normalise
from abreast.text.template import ChatTemplates


@dataclass(frozen=True)
class Chat:
    messages: Any
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    chat_template: Any = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    add_special_tokens: bool = False
    """The template writes BOS if the model wants one."""
    tool_parser: str = "auto"
    reasoning_parser: str = "think"
    in_parts: bool = False
    """Its caller reads events, and not the text."""

    @cached_property
    def offered(self) -> list[Json]:
        """The tools that the model is shown."""
        if not isinstance(self.tools, list | tuple | None):
            raise RequestError(f"tools must be a list, not {brief(self.tools)}.")
        tools = [_tool(index, tool) for index, tool in enumerate(self.tools or ()) if not _is_built_in(tool)]
        match self.tool_choice:
            case {"allowed_tools": {"tools": [*allowed]}}:
                names = [_tool(index, it)["function"]["name"] for index, it in enumerate(allowed)]
                return [tool for tool in tools if tool["function"]["name"] in names]
        return [] if self.tool_choice == "none" else tools

    @cached_property
    def forced(self) -> list[Json]:
        """The tools of which it must call one."""
        match self.tool_choice:
            case None | "auto" | "none" | {"allowed_tools": {"mode": "auto"}}:
                return []
        if not self.offered:
            raise RequestError("tool_choice asks for a call, and there are no tools. Add them.")
        match self.tool_choice:
            case "required" | {"allowed_tools": {"mode": "required"}}:
                return self.offered
            case {"function": {"name": name}}:
                if found := [tool for tool in self.offered if tool["function"]["name"] == name]:
                    return found[:1]
                raise RequestError(f"tool_choice names {brief(name)}, which is not among the tools. Add it.")
        form = '{"type": "function", "function": {"name": ...}}'
        raise RequestError(f"tool_choice must be auto, none, required or {form}, not {brief(self.tool_choice)}.")


def _is_built_in(tool: Any) -> bool:
    """Such as GLM's ``{"type": "python"}``, which only its template knows."""
    return isinstance(tool, Mapping) and tool.get("type", "function") != "function" and "function" not in tool


def _tool(index: int, tool: Any) -> Json:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
        raise RequestError(f"tools[{index}] must be {form}, not {brief(tool)}.")
    if not isinstance(function.get("parameters"), Mapping | None):
        raise RequestError(f"tools[{index}] must have a JSON schema as its parameters. Give a dict.")
    return {"type": "function", "function": dict(function)} if function is tool else {**tool}


def render(chat: Chat, style: Style, templates: ChatTemplates) -> tuple[str, Start]:
    """The prompt, and where in the reply it leaves off."""
    traits, calls = style.traits, (*style.form.calls, known.HERMES)[0]
    if not (chat.in_parts or chat.offered):  # the library's callers may write results in a template's own way
        traits = replace(traits, result_role=traits.result_role or "tool")
    given = normalise(chat.messages, style.source)
    messages, last = history.adapt(given, traits, style.form, calls), given[-1]
    written = last["content"] if chat.continue_final_message and last["role"] == "assistant" else None
    if written is not None and not last.get("reasoning_content"):
        messages[-1] = messages[-1] | {"content": written}  # as it is, even with markup or no text
    if chat.offered and not traits.lists_tools:
        messages = history.with_tools_as_text(messages, [*map(_without_strict, chat.offered)], traits, calls)
    options = {name: getattr(chat, name) for name in ("add_generation_prompt", "continue_final_message")}

    def rendered(change: Callable[[Json], Json]) -> str:
        """The library's callers may give a tool in some other form that their template expects."""
        listed = chat.tools if chat.tools and chat.tool_choice != "none" and traits.takes_tools else ()
        own = [it for it in listed if "function" not in it]
        tools = own + [change(_without_strict(it)) for it in chat.offered if it in listed]
        return templates.render_source(
            style.source, messages, tools=tools or None, **options, **_variables(chat, style)
        )

    try:
        prompt = rendered(history.whole_tool if traits.needs_whole_tools else dict)
    except RequestError as error:
        if not chat.offered or error.__cause__:  # which is the template's own refusal
            raise
        prompt = rendered(history.plain_tool)
    return _where(prompt, written or "", style.form.reasoning)


def _where(prompt: str, written: str, markers: Markers | None) -> tuple[str, Start]:
    """``written`` is the message that goes on."""
    text = written.strip()
    if markers is None:
        return prompt, "mid-text" if text else "reply"
    before = prompt.rstrip().removesuffix(text).rstrip()
    if markers.closer in text or not (text.startswith(markers.opener) or before.endswith(markers.opener)):
        return prompt, "mid-text" if text and not text.endswith(markers.closer) else "reply"
    if text.startswith(markers.opener):  # a template may have put an empty block of reasoning in front of this one
        empty = rf"({re.escape(markers.opener)}\s*)?({re.escape(markers.closer)})?$"
        if (own := re.sub(empty, "", before[-100:], count=1)) != before[-100:]:
            prompt = before[:-100] + own + written.lstrip()
    return prompt, "mid-reasoning" if text.removeprefix(markers.opener).strip() else "reasoning"


def is_closed(prompt: str, style: Style) -> bool:
    """The template has turned reasoning off, by writing an empty block of it."""
    return style.form.reasoning is not None and prompt.rstrip().endswith(style.form.reasoning.closer)


def _without_strict(tool: Json) -> Json:
    return tool | {"function": {key: value for key, value in tool["function"].items() if key != "strict"}}


def _variables(chat: Chat, style: Style) -> Json:
    """Templates that have no levels of effort have a switch, under one of two names."""
    effort, variables = chat.reasoning_effort, dict(chat.variables)
    switch = variables.get("enable_thinking", None if effort is None else effort != "none")
    if effort in ("none", "minimal") and style.form.text == known.HARMONY.text:
        effort = "low"
    derived = {"reasoning_effort": effort, "enable_thinking": switch, "thinking": switch}
    return {name: value for name, value in derived.items() if value is not None} | variables
