"""A chat, as every API and the library ask for one, and the prompt that it becomes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from abreast.core.errors import RequestError, brief
from abreast.text.chat import history, known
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
        tools = [_tool(index, tool) for index, tool in enumerate(self.tools or ())]
        return [] if self.tool_choice == "none" else tools

    @cached_property
    def forced(self) -> list[Json]:
        """The tools of which it must call one."""
        if self.tool_choice in (None, "auto", "none"):
            return []
        if not self.offered:
            raise RequestError("tool_choice asks for a call, and there are no tools. Add them.")
        match self.tool_choice:
            case "required":
                return self.offered
            case {"function": {"name": name}}:
                if found := [tool for tool in self.offered if tool["function"]["name"] == name]:
                    return found[:1]
                raise RequestError(f"tool_choice names {brief(name)}, which is not among the tools. Add it.")
        form = '{"type": "function", "function": {"name": ...}}'
        raise RequestError(f"tool_choice must be auto, none, required or {form}, not {brief(self.tool_choice)}.")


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
    traits, markers, calls = style.traits, style.form.reasoning, (*style.form.calls, known.HERMES)[0]
    given = normalise(chat.messages, style.source)
    last, continues = given[-1], chat.continue_final_message
    # A reply that was cut in its reasoning goes on there. Templates would close that reasoning.
    unfinished = last.get("reasoning_content") if continues and markers and not last["content"] else None
    messages = history.adapt(given[:-1] if unfinished and given[:-1] else given, traits, style.form, calls)
    if continues and not unfinished and not last.get("reasoning_content") and last["role"] == "assistant":
        messages[-1] = messages[-1] | {"content": last["content"]}  # as it is, even with markup or no text
    tools = [_shown(tool, traits.needs_whole_tools) for tool in chat.offered]
    if tools and not traits.lists_tools:
        messages = history.with_tools_as_text(messages, tools, traits, calls)
    # The library's callers may give a bare function, as some templates expect.
    tools = [it if "function" in given else it["function"] for it, given in zip(tools, chat.tools or (), strict=False)]
    prompt = templates.render_source(
        style.source,
        messages,
        add_generation_prompt=chat.add_generation_prompt or bool(unfinished),
        continue_final_message=continues and (chat.add_generation_prompt or not unfinished),
        tools=tools if tools and traits.takes_tools else None,
        **_variables(chat, style),
    )
    if markers is None:
        return prompt, "mid-text" if continues else "reply"
    if unfinished:
        prompt = prompt.rstrip().removesuffix(markers.closer) if is_closed(prompt, style) else prompt
        opener = "" if prompt.rstrip().endswith(markers.opener) else markers.opener + "\n" * style.form.is_plain
        return prompt + opener + unfinished, "mid-reasoning"
    written = last["content"].strip() if continues else ""
    is_opened = written.startswith(markers.opener) or prompt.rstrip().removesuffix(written).rstrip().endswith(
        markers.opener
    )
    if not is_opened or markers.closer in written:
        return prompt, "mid-text" if written and not written.endswith(markers.closer) else "reply"
    return prompt, "mid-reasoning" if written.removeprefix(markers.opener).strip() else "reasoning"


def is_closed(prompt: str, style: Style) -> bool:
    """The template has turned reasoning off, by writing an empty block of it."""
    return style.form.reasoning is not None and prompt.rstrip().endswith(style.form.reasoning.closer)


def _shown(tool: Json, whole: bool) -> Json:
    tool = tool | {"function": {key: value for key, value in tool["function"].items() if key != "strict"}}
    return history.whole_tool(tool) if whole else tool


def _variables(chat: Chat, style: Style) -> Json:
    """Templates that have no levels of effort have a switch, under one of two names."""
    effort, variables = chat.reasoning_effort, dict(chat.variables)
    switch = variables.get("enable_thinking", None if effort is None else effort != "none")
    if effort in ("none", "minimal") and style.form.text == known.HARMONY.text:
        effort = "low"
    derived = {"reasoning_effort": effort, "enable_thinking": switch, "thinking": switch}
    return {name: value for name, value in derived.items() if value is not None} | variables
