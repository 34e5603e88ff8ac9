"""Finds the tool calls in a reply as it is made. The result does not depend on how the text is cut into chunks."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from abreast.text.reasoning import partial_end
from abreast.text.tool_formats import ToolFormat

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*("(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class CallPart(NamedTuple):
    """A piece of a call's arguments. The first piece has its name."""

    call: int
    name: str | None
    arguments: str


class ToolCalls:
    """Text that only looks like a call stays text. A call without markers must begin the reply, and name a tool."""

    def __init__(self, form: ToolFormat, names: Collection[str]) -> None:
        self.count = 0
        self._form, self._names = form, names
        self._state = self._text if form.opener else self._before
        self._held = self._body = ""
        self._output: list[str] = []
        self._parts: list[CallPart] = []

    def feed(self, chunk: str, last: bool = False) -> tuple[str, list[CallPart]]:
        """The new text, and a part for each call that has grown."""
        for character in chunk:
            self._state(character)
        if last and self._state != self._after and not (self.count and not self._held.strip()):
            self._output.append(self._held)
        output, parts, self._output, self._parts = self._output, self._parts, [], []
        return "".join(output), parts

    def _text(self, character: str) -> None:
        self._held += character
        if not self._form.opener:
            self._release(len(self._held))
        elif self._held.endswith(self._form.opener):
            self._state = self._before
        else:
            self._release(partial_end(self._held, self._form.opener))

    def _release(self, count: int) -> None:
        self._output.append(self._held[:count])
        self._held = self._held[count:]

    def _no_call(self, character: str = "") -> None:
        self._release(len(self._held))
        self._state = self._text
        if character:
            self._text(character)

    def _before(self, character: str) -> None:
        if character == "{":
            self._body, self._depth, self._quoted, self._escaped = "", 0, False, False
            self._announced = self._streaming = False
            self._state = self._within
            self._within(character)
        elif character.isspace():
            self._held += character
        else:
            self._no_call(character)

    def _within(self, character: str) -> None:
        if self._quoted:
            self._quoted, self._escaped = self._escaped or character != '"', not self._escaped and character == "\\"
        elif character == "<":  # the closing marker, after too few braces
            self._end()
            self._state(character)
            return
        else:
            self._quoted = character == '"'
            self._depth += (character in "{[") - (character in "}]")
        if self._streaming:
            self._grow(character)
            self._streaming = self._depth > 1
        elif not self._announced:
            self._held, self._body = self._held + character, self._body + character
            head = _HEAD.fullmatch(self._body) if character == "{" and self._depth == 2 else None
            self._streaming = bool(head and self._announce(json.loads(head[1]), "{"))
        if self._depth == 0:
            self._end()

    def _announce(self, name: Any, arguments: str) -> bool:
        if isinstance(name, str) and (self._form.opener or name in self._names):
            self._parts.append(CallPart(self.count, name, arguments))
            self.count, self._held, self._announced = self.count + 1, "", True
        return self._announced

    def _grow(self, text: str) -> None:
        part = self._parts.pop() if self._parts else CallPart(self.count - 1, None, "")
        self._parts.append(part._replace(arguments=part.arguments + text))

    def _end(self) -> None:
        """A call whose fields come in another order is read once it is whole."""
        if not self._announced:
            try:
                call = json.loads(self._body)
            except (ValueError, RecursionError):
                call = {}
            arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
            if arguments is not None:
                text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                self._announce(call.get("name"), text)
        if self._announced:
            self._state = self._after
        else:
            self._no_call()

    def _after(self, character: str) -> None:
        """Consumes the closing marker, or the separator between two calls."""
        if not self._held and (character.isspace() or character in ";}"):
            return
        if not self._form.closer:
            self._before(character)
        elif self._form.closer.startswith(self._held + character):
            self._held += character
            if self._held == self._form.closer:
                self._held, self._state = "", self._text
        else:
            self._state = self._text
            self._text(character)
