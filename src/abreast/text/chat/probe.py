"""Renders made-up conversations with a chat template, to learn its format and what it can take."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from abreast.core.errors import RequestError
from abreast.text.chat import known
from abreast.text.chat.formats import THINK, CallFormat, Markers, ReplyFormat
from abreast.text.chat.patterns import atoms, first_atom, is_tag, shared_end, shared_start
from abreast.text.chat.probe_calls import ARGUMENTS, IDS, NAMES, call_format
from abreast.text.messages import with_reasoning

Json = dict[str, Any]
Render = Callable[..., str]
"""Takes messages, and the keywords of ``ChatTemplates.render``."""
Ids = Literal["any", "nine", "named"]
_QUESTION, _ANSWER, _THOUGHT, _RESULT = "Probequestion", "Probeanswer", "Probethought", "Proberesult"
_USER = {"role": "user", "content": _QUESTION}
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_LONG_ID = "call_" + "0" * 24


@dataclass(frozen=True)
class Traits:
    """What a template shows, and the form in which it takes it. ``history.py`` makes up for the rest."""

    takes_tools: bool = True
    lists_tools: bool = False
    needs_whole_tools: bool = False
    """It fails on a tool without a description or parameters."""
    tools_in_system: tuple[str, bool] | None = None
    """The field of a system message whose tools it lists, as Phi-4-mini's does, and whether that holds text."""
    several_systems: bool = True
    shows_developer: bool = True
    takes_system: bool = True
    needs_reasoning: bool = False
    takes_empty_reply: bool = True
    reasoning_as_part: bool = False
    result_role: str | None = None
    """Of the message in which it shows a call's result."""
    shows_calls: bool = False
    ids: Ids = "any"
    """Mistral's take nine letters or digits, and Kimi's hold the tool's name."""
    arguments_as_text: bool = False
    blank: str | None = ""
    """The content of a message that only calls."""
    several_calls: bool = True
    text_with_calls: bool = True
    reasoning_with_text_and_calls: bool = True
    user_after_calls: bool = True


@dataclass(frozen=True)
class Findings:
    traits: Traits
    form: ReplyFormat
    reasons: bool
    """The template has markers for reasoning."""


def probe(render: Render, source: str, ends: Collection[str]) -> Findings:
    """``ends`` are the tokens that end a reply."""
    return _Probe(render, source, ends).findings()


def with_spellings(shown: CallFormat, named: Sequence[CallFormat]) -> tuple[CallFormat, ...]:
    """The named ones too, if one of them begins with the same marker."""
    is_same = first_atom(shown.head(True)) in {first_atom(it.head(True)) for it in named}
    return tuple(dict.fromkeys((shown, *named))) if is_same else (shown,)


def _tool(name: str) -> Json:
    inner = {"array": {"items": {"type": "string"}}, "object": {"additionalProperties": {"type": "string"}}}
    properties = {
        key: {"type": kind, "description": "A value.", **inner.get(kind, {})} for key, (kind, _) in ARGUMENTS.items()
    }
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def _reply(content: Any = _ANSWER) -> Json:
    return {"role": "assistant", "content": content}


class _Probe:
    def __init__(self, render: Render, source: str, ends: Collection[str]) -> None:
        self._render, self._source, self._ends = render, source, ends
        self._tools: list[Json] | None = [*map(_tool, NAMES)]
        self._traits = Traits()
        self._note(lists_tools=NAMES[0] in self._whole([_USER]))
        if not self._whole([_USER]):
            self._tools = None
            self._note(takes_tools=False)
        self._note(needs_reasoning=not self._after(_reply()))

    def _whole(self, messages: list[Json], **options: Any) -> str:
        """Empty if the template fails."""
        options = {"tools": self._tools, "add_generation_prompt": messages[-1]["role"] != "assistant"} | options
        if self._traits.needs_reasoning:
            messages = [{"reasoning_content": "", **it} for it in messages]
        try:
            return self._render(messages, **options)
        except RequestError:
            return ""

    def _after(self, *messages: Json, **options: Any) -> str:
        """What follows a user's question."""
        return self._whole([_USER, *messages], **options).partition(_QUESTION)[2]

    def _calling(self, *arguments: Mapping[str, Any], **fields: Any) -> Json:
        calls = []
        for index, given in enumerate(arguments or [{"alpha": "Probevalue"}]):
            own = f"functions.{NAMES[index]}:{index}" if self._traits.ids == "named" else IDS[index]
            function = {
                "name": NAMES[index],
                "arguments": json.dumps(given) if self._traits.arguments_as_text else given,
            }
            calls.append({"id": own, "type": "function", "function": function})
        return _reply(self._traits.blank) | {"tool_calls": calls} | fields

    def _result(self, role: str = "tool", own: str = IDS[0]) -> Json:
        return {"role": role, "content": _RESULT, "tool_call_id": own, "name": NAMES[0]}

    def _note(self, **traits: Any) -> None:
        self._traits = replace(self._traits, **traits)

    def findings(self) -> Findings:
        systems = [{"role": "system", "content": it} for it in (_ANSWER, _RESULT)]
        self._note(
            needs_whole_tools=bool(self._tools)
            and not self._whole([_USER], tools=[{"type": "function", "function": {"name": NAMES[0]}}]),
            takes_system=_ANSWER in self._whole([{"role": "system", "content": _ANSWER}, _USER]),
            several_systems=all(it in self._whole([*systems, _USER]) for it in (_ANSWER, _RESULT)),
            shows_developer=_ANSWER in self._whole([{"role": "developer", "content": _ANSWER}, _USER]),
            takes_empty_reply=bool(self._after(_reply(""), _USER)),
        )
        if not self._traits.lists_tools:
            self._note(tools_in_system=self._tools_in_system())
        self._find_how_calls_are_given()
        if self._traits.shows_calls:
            self._find_what_may_go_with_calls()
        self._note(result_role=self._result_role())
        shown = self._reasoning()
        listed = (it for it in known.REASONING.values() if it.reasoning and it.reasoning.closer in self._source)
        form = shown or next((it for it in listed if it is not known.HARMONY), ReplyFormat())
        if known.HARMONY.text.opener in self._source:
            form = replace(known.HARMONY, calls=known.CALLS["openai"])
        else:
            form = self._with_calls(self._with_text_markers(form))
        if any("functions.$name:$index" in it.first for it in form.calls):
            self._note(ids="named")
        return Findings(self._traits, form, bool(shown) or (form.reasoning or THINK).closer in self._source)

    def _tools_in_system(self) -> tuple[str, bool] | None:
        for key, as_text in itertools.product(("tools", "functions"), (False, True)):
            system = {"role": "system", "content": "", key: json.dumps(self._tools) if as_text else self._tools}
            if NAMES[0] in (text := self._whole([system, _USER])) and f"'{NAMES[0]}'" not in text:
                return key, as_text
        return None

    def _find_how_calls_are_given(self) -> None:
        """A template that prints a dict as Python does was written for arguments as text."""
        for blank in ("", None):
            for as_text in (False, True):
                self._note(blank=blank, arguments_as_text=as_text)
                if "Probevalue" in (text := self._after(self._calling())) and "{'alpha'" not in text:
                    self._note(shows_calls=True, ids="any" if NAMES[0] in text else "named")
                    return
        self._note(blank="", arguments_as_text=False)

    def _find_what_may_go_with_calls(self) -> None:
        call, both = self._calling(), with_reasoning(self._calling(content=_ANSWER), _THOUGHT)
        with_long_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": _LONG_ID}]}
        if self._after(call, self._result()) and not self._after(with_long_id, self._result(own=_LONG_ID)):
            self._note(ids="nine")
        self._note(
            several_calls=NAMES[1] in self._after(self._calling({}, {})),
            text_with_calls=NAMES[0] in self._after(self._calling(content=_ANSWER)),
            reasoning_with_text_and_calls=bool(self._after(both)),
            user_after_calls=bool(self._after(call, self._result(), _USER) and self._after(call, _USER)),
        )

    def _result_role(self) -> str | None:
        """A template that knows nothing of tools may still print any role, which its model has never seen."""
        before = self._calling() if self._traits.shows_calls else _reply()
        for role in ("tool", "observation", "environment", "ipython"):
            is_named = any(f"{quote}{role}{quote}" in self._source for quote in "'\"")
            is_expected = role == "tool" and (self._traits.lists_tools or self._traits.shows_calls)
            if (is_named or is_expected) and _RESULT in self._after(before, self._result(role)):
                return role
        return None

    def _reasoning(self) -> ReplyFormat | None:
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]
        tried = [with_reasoning(_reply(), _THOUGHT), with_reasoning(self._calling(), _THOUGHT)]
        for message in (*tried, _reply(parts)):
            before, found, after = self._after(message, **_THINKING_ON).partition(_THOUGHT)
            closer = next(filter(is_tag, atoms(after)), "")
            if found and closer and after.lstrip().startswith(closer):
                break
        else:
            return None
        self._note(reasoning_as_part=message not in tried)
        prompt = self._after(**_THINKING_ON)
        start = len(shared_start(prompt, before))
        # Where the prompt has opened the reasoning, the opener is its last tag, or else text that only the prompt has.
        last_tag = before.rfind(next(filter(is_tag, reversed(atoms(before))), before))
        opener = before[start:].strip() or prompt[start:].partition(closer)[0].strip() or before[last_tag:].strip()
        rest, answers, _ = after.partition(closer)[2].partition(_ANSWER)
        has_text = answers and not message.get("tool_calls")
        return ReplyFormat(Markers(opener, closer), rest if has_text else rest[: len(rest) - len(rest.lstrip())])

    def _turn(self, message: Json, form: ReplyFormat) -> str:
        """What the model itself would have written for this message, with no reasoning, and the end of its turn."""
        text, header, markers = self._after(message), self._after().rstrip(), form.reasoning or THINK
        for marker in reversed(markers):
            header = header.removesuffix(marker).rstrip()
        if not text.startswith(header):
            header = shared_start(text, self._after(_reply("Otherwise")))
        text = text[len(header) :]
        if text.lstrip().startswith(tuple(markers)):
            text = text.lstrip().removeprefix(markers.opener).lstrip().removeprefix(markers.closer)
            text = text.lstrip().removeprefix(form.resume.strip())
        return text

    def _with_text_markers(self, form: ReplyFormat) -> ReplyFormat:
        opener, found, rest = self._turn(_reply(), replace(form, resume="")).partition(_ANSWER)
        if not (found and (any(map(is_tag, atoms(opener))) or re.fullmatch(r"\w+\n", opener))):
            return form
        closer = next(iter(atoms(rest)), "")
        markers = Markers(opener.lstrip("\n"), closer if is_tag(closer) and closer not in self._ends else "")
        return replace(form, text=markers, resume=form.resume.removesuffix(markers.opener))

    def _calls_text(self, form: ReplyFormat, *arguments: Mapping[str, Any]) -> str:
        """Without the end of the turn."""
        text = self._turn(self._calling(*arguments), form).lstrip("\n")
        ends = [found for end in self._ends for found in re.finditer(re.escape(end), text)]
        start = max((it.end() for it in ends if it.end() <= text.find(NAMES[0])), default=0)
        if stops := [it.start() for it in ends if it.start() > start]:
            return text[start : min(stops)]
        end_of_turn = self._after(_reply()).partition(_ANSWER)[2]
        return text[start:].rstrip().removesuffix(shared_end(text.rstrip(), end_of_turn.rstrip()))

    def _with_calls(self, form: ReplyFormat) -> ReplyFormat:
        named = next((known.CALLS[name] for sign, name in known.SIGNS.items() if sign in self._source), ())
        if self._traits.shows_calls:
            shown = call_format(functools.partial(self._calls_text, form), self._traits.several_calls)
            return replace(form, calls=with_spellings(shown, named) if shown else ())
        return replace(form, calls=named or (() if self._traits.lists_tools else (known.HERMES,)))
