"""Splits a reply into reasoning, text and calls while it is written."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from abreast.text.chat.arguments import LiteralReader, Malformed, TagReader, expect
from abreast.text.chat.events import Event, Kind
from abreast.text.chat.formats import JSON, CallFormat, ReplyFormat, Tags
from abreast.text.chat.patterns import NAME, SLOTS, atoms, first_atom, is_tag
from abreast.text.chat.scanner import SPACE, Reader, Scanner

Start = Literal["reply", "reasoning", "mid-reasoning", "mid-text"]
"""Where the prompt has left off: before the reply, after the reasoning's opener, or within a message that goes on."""
_MOST_UNFINISHED = 4
"""After so many calls that ran on to the end of the reply, the rest is text. Each is a further pass over it."""
_ARGUMENT_KEYS = ("arguments", "parameters")
_STRAY, _ANY = re.compile(r"[};]*"), re.compile(".*", re.DOTALL)


class ReplyParser:
    """What only looks like a call stays text. A call that the token limit cuts keeps the arguments that it has."""

    def __init__(
        self,
        form: ReplyFormat,
        schemas: Mapping[str, Any],
        start: Start = "reply",
        *,
        enforced: bool = False,
        forced: bool = False,
        parallel: bool = True,
    ) -> None:
        """``schemas`` has the parameters of each tool. A call is held back until it is whole, so that a malformed one
        can still become text, unless a grammar has ``enforced`` it. ``forced`` says that it allows nothing but calls.
        """
        self._form, self._schemas, self._forced, self._parallel = form, schemas, forced, parallel
        self._enforced, self._unfinished = enforced or forced, 0
        self._dropped = [it for it in (form.resume, *form.text, *form.ignored) if any(map(is_tag, atoms(it)))]
        self._scanner, self._cut = Scanner(), False
        self._events: list[tuple[Kind, list[str]]] = []
        self._held: list[Event] = []
        """Of the call that is being read."""
        self._call_start, self._released, self._begun, self._whole = 0, False, 0, 0
        self._reader = self._reply(start)

    @property
    def has_called(self) -> bool:
        """There are calls, and all are whole."""
        return 0 < self._begun == self._whole

    def feed(self, chunk: str, finish_reason: str | None = None) -> list[Event]:
        self._scanner.text += chunk
        self._scanner.ended, self._cut = finish_reason is not None, finish_reason not in (None, "stop")
        next(self._reader, None)
        events, self._events = self._events, []
        return [Event(kind, "".join(parts)) for kind, parts in events]

    def _emit(self, kind: Kind, text: str = "") -> None:
        self._begun += kind == "call"
        self._whole += kind == "called"
        is_surplus = kind not in ("reasoning", "text") and self._begun > 1 and not self._parallel
        if is_surplus or not (text or kind == "called"):
            return
        if self._events and self._events[-1][0] == kind != "call":
            self._events[-1][1].append(text)
        else:
            self._events.append((kind, [text]))

    def _reply(self, start: Start) -> Reader[None]:
        scanner, form = self._scanner, self._form
        has_text, may_reason = start == "mid-text", start == "reply" and form.reasoning is not None
        at_boundary, after_markup = not has_text, False
        if form.reasoning and start in ("reasoning", "mid-reasoning"):
            yield from self._reasoning(start)
            after_markup = True
        markers = [*self._dropped, *(it.head(True) for it in form.calls if not it.is_bare)]
        plain = _all_but(markers) if markers or form.calls else _ANY
        if at_boundary and form.text.opener not in self._dropped:  # a plain word, which counts only here
            yield from scanner.take(form.text.opener)
        while True:
            space = yield from scanner.run(SPACE)
            scanner.forget()
            if not (yield from scanner.peek()):
                self._emit("text", "" if self._begun or (after_markup and not has_text) else space)
                return
            may_open = at_boundary and (may_reason or bool(form.resume.strip()))
            if may_open and (yield from self._opens_reasoning()):
                yield from self._reasoning("reasoning")
            elif not ((yield from self._calls(at_boundary)) or (yield from self._drops(may_open))):
                self._emit("text", ("" if after_markup and not has_text else space) + scanner.text[scanner.at])
                scanner.at += 1
                has_text, at_boundary = True, False
                yield from scanner.stream(plain, self._say)
                continue
            at_boundary, after_markup, may_reason = True, True, False

    def _say(self, text: str) -> None:
        self._emit("text", text)
        self._scanner.forget()

    def _opens_reasoning(self) -> Reader[bool]:
        markers = self._form.reasoning
        return markers is not None and (yield from self._scanner.match(markers.opener)) is not None

    def _drops(self, may_open: bool) -> Reader[bool]:
        """Markup between the parts of a reply. The token limit may have cut it, or cut the opener of reasoning."""
        scanner = self._scanner
        for pattern in self._dropped:
            if (yield from scanner.match(pattern)) is not None:
                return True
        openers = [self._form.reasoning.opener] if may_open and self._form.reasoning else []
        for pattern in (*self._dropped, *openers) if self._cut else ():
            scanner.ran_out = False
            if not (yield from scanner.sees(pattern)) and scanner.ran_out and self._is_markup(pattern):
                scanner.at = len(scanner.text)
                return True
        return False

    def _is_markup(self, pattern: str) -> bool:
        """What is left of a text that has ended is enough to tell."""
        return self._forced or self._scanner.text[self._scanner.at :].lstrip().startswith(first_atom(pattern))

    def _reasoning(self, start: Start) -> Reader[None]:
        """Whitespace round the markers is dropped."""
        scanner, closer = self._scanner, self._form.reasoning.closer if self._form.reasoning else ""
        marked = [it for it in self._form.calls if not it.is_bare]
        plain = _all_but([closer, *(it.head(True) for it in marked)])
        if start == "reasoning":
            yield from self._opens_reasoning()  # the prompt's, once more
            yield from scanner.run(SPACE)
        while True:
            space = yield from scanner.run(SPACE)
            scanner.forget()
            if (yield from scanner.match(closer)) is not None or (yield from self._ends_in_calls(closer)):
                return
            self._emit("reasoning", space + (character := (yield from scanner.peek())))
            if not character:
                return
            scanner.at += 1
            yield from scanner.stream(plain, lambda text: self._emit("reasoning", text))

    def _ends_in_calls(self, closer: str) -> Reader[bool]:
        """Some models call without closing their reasoning. If more follows a call, it was only a draft."""
        scanner, start = self._scanner, self._scanner.at
        if not any(it.head(True).lstrip().startswith(scanner.text[start : start + 1]) for it in self._form.calls):
            return False
        trial = ReplyParser(self._form, self._schemas)
        trial._scanner, trial._unfinished = scanner, self._unfinished
        while (yield from trial._calls(at_boundary=False)):
            yield from scanner.run(SPACE)
        self._unfinished = trial._unfinished
        yield from scanner.match(closer)
        if trial.has_called and not (yield from scanner.after_space()) and not self._cut:
            for kind, parts in trial._events:
                self._emit(kind, "".join(parts))
            return True
        scanner.at = start
        return False

    def _calls(self, at_boundary: bool) -> Reader[bool]:
        scanner = self._scanner
        for form in self._form.calls if self._unfinished < _MOST_UNFINISHED else ():
            if (at_boundary or not form.is_bare) and (yield from self._call(form, form.first)):
                while form.next is not None and (yield from self._call(form, form.next)):
                    pass
                for atom in atoms(form.last):  # each part may be missing
                    if not atom.isspace() and (yield from scanner.match(atom)) is None:
                        yield from scanner.run(_STRAY)
                        yield from self._skip(atom)
                yield from scanner.run(_STRAY)
                return True
        return False

    def _skip(self, atom: str) -> Reader[None]:
        scanner = self._scanner
        scanner.ran_out = False
        if (yield from scanner.match(atom)) is None and scanner.ran_out:
            scanner.at = len(scanner.text)

    def _call(self, form: CallFormat, pattern: str) -> Reader[bool]:
        scanner = self._scanner
        self._held, self._call_start, self._released, scanner.ran_out = [], scanner.at, False, False
        try:
            yield from self._read_call(form, pattern)
            self._hold("called")
        except Malformed:
            if not (self._released or self._is_cut_call(form, pattern)):
                self._unfinished += scanner.ran_out and bool(self._held)
                scanner.at = self._call_start
                return False
            if scanner.ran_out or self._forced:
                yield from scanner.run(_ANY)
            self._release()
            return bool(scanner.at > self._call_start)
        self._release()
        return True

    def _is_cut_call(self, form: CallFormat, pattern: str) -> bool:
        scanner = self._scanner
        if not (scanner.ran_out and (self._cut or self._forced)):
            return False
        end, scanner.at = scanner.at, self._call_start
        is_marked = self._forced or pattern != form.first or (not form.is_bare and self._is_markup(pattern))
        scanner.at = end
        return bool(self._held) or is_marked

    def _hold(self, kind: Kind, text: str = "") -> None:
        self._held.append(Event(kind, text))
        if self._enforced:
            self._release()

    def _release(self) -> None:
        for event in self._held:
            self._emit(*event)
        self._held, self._released = [], True

    def _announce(self, form: CallFormat, name: Any) -> None:
        if not (isinstance(name, str) and name and (name in self._schemas or not form.is_bare)) or len(name) > 256:
            raise Malformed
        self._hold("call", name)

    def _arguments(self, text: str) -> None:
        self._hold("arguments", text)

    def _read_call(self, form: CallFormat, pattern: str) -> Reader[None]:
        scanner, syntax = self._scanner, form.arguments
        if (slots := (yield from scanner.match(pattern, self._schemas))) is None:
            raise Malformed
        if form.envelope:
            yield from self._read_envelope(form, form.envelope.opener)
            return
        name = slots[NAME]
        if name not in self._schemas and pattern.rstrip().endswith(NAME) and not (yield from scanner.after_space()):
            raise Malformed
        self._announce(form, name)
        if isinstance(syntax, Tags):
            followers = [it for it in (form.next, form.last) if it]
            reader = TagReader(scanner, syntax, followers, self._schemas.get(name), lenient=not self._enforced)
            yield from reader.arguments(self._arguments)
        else:
            yield from LiteralReader(scanner, syntax).arguments(self._arguments)

    def _read_envelope(self, form: CallFormat, head: str) -> Reader[None]:
        """A JSON object, with its fields in any order."""
        reader, fields = LiteralReader(self._scanner), dict[str, Any]()
        keys = re.findall(r'"([^"]*)"\s*:', head)
        name_key = next(iter(re.findall(rf'"([^"]*)"\s*:\s*"{re.escape(NAME)}"', head)), None)
        yield from expect(self._scanner, "{")
        while (yield from reader.has_more("}", not fields)):
            key = yield from reader.key()
            name = fields.get(name_key) if name_key else key
            if name is None or not (keys[-1] in (key, *SLOTS) or key in _ARGUMENT_KEYS):
                fields[key] = yield from reader.whole_value()
                continue
            self._announce(form, name)
            yield from reader.arguments(self._arguments)
            yield from self._rest_of_envelope(reader)
            return
        name = fields.pop(name_key or "", None)
        arguments = next((fields[key] for key in (keys[-1], *_ARGUMENT_KEYS) if key in fields), None)
        if arguments is None and fields.keys() - {*keys, *_ARGUMENT_KEYS, "type", "id"}:
            raise Malformed
        self._announce(form, name)
        written = Scanner(JSON.write(arguments), ended=True)
        yield from LiteralReader(written).arguments(self._arguments)

    def _rest_of_envelope(self, reader: LiteralReader) -> Reader[None]:
        """The call is whole with its arguments, even if the last brace is missing."""
        scanner, start = self._scanner, self._scanner.at
        try:
            while (yield from reader.has_more("}", False)):
                yield from reader.key()
                yield from reader.whole_value()
        except Malformed:
            if scanner.text[start:].lstrip().startswith(",") and not scanner.ran_out:
                raise
            scanner.at = len(scanner.text) if scanner.ran_out else start


def _all_but(patterns: list[str]) -> re.Pattern[str]:
    """A run of characters in which none of these can begin, without the whitespace at its end."""
    return re.compile(f"(?:\\s*[^\\s{re.escape(''.join(it.lstrip()[:1] for it in patterns))}]+)*")
