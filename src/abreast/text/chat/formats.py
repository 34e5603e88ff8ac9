"""How a model marks its reasoning and its calls. A format is data, which the parser and the grammar both read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from abreast.text.chat.patterns import NAME, fill, first_atom
from abreast.text.schemas import kind_of


class Markers(NamedTuple):
    opener: str = ""
    closer: str = ""


@dataclass(frozen=True)
class Literals:
    """Arguments as JSON, or in a notation that differs from it only in its punctuation."""

    keywords: bool = False
    """The outermost object is written ``(key=value)``, and the constants are Python's."""
    quote: str = ""
    """Strings lie between two of these, with no escapes, and keys are bare."""
    sorts_keys: bool = False

    def punctuation(self, outermost: bool) -> tuple[str, str, str, str]:
        """An object's opening bracket, what follows a key, what follows a value, and its closing bracket."""
        if self.keywords and outermost:
            return "(", "=", ", ", ")"
        return ("{", ":", ",", "}") if self.quote else ("{", ": ", ", ", "}")

    def key(self, key: str, outermost: bool) -> str:
        return key if self.quote or (self.keywords and outermost) else json.dumps(key, ensure_ascii=False)

    def write(self, value: Any, outermost: bool = True) -> str:
        opening, colon, comma, closing = self.punctuation(outermost)
        if isinstance(value, Mapping):
            members = (self.key(key, outermost) + colon + self.write(it, False) for key, it in value.items())
            return opening + comma.join(members) + closing
        if isinstance(value, list):
            return f"[{comma.join(self.write(it, False) for it in value)}]"
        if isinstance(value, str) and self.quote:
            return self.quote + value + self.quote
        is_constant = value is None or isinstance(value, bool)
        return repr(value) if self.keywords and is_constant else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Tags:
    """Each argument lies between two tags. A string stands there as it is, so only the schema tells its type."""

    opener: str
    closer: str
    types: tuple[tuple[str, str], ...] = ()
    """For each JSON type, the word that fills the opener's ``$type``."""
    escape: Markers = Markers()
    """Round a string that has markup of its own, as CDATA is."""
    sorts_keys: bool = False

    def opener_of(self, key: str, kind: str) -> str:
        return fill(self.opener, key=key, type=dict(self.types).get(kind, ""))

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self.opener_of(key, kind_of(it)) + (it if isinstance(it, str) else JSON.write(it)) + self.closer
            for key, it in arguments.items()
        )


JSON, PYTHON = Literals(), Literals(keywords=True)


@dataclass(frozen=True)
class CallFormat:
    """Calls are written ``first``, arguments, ``next``, arguments, ..., ``last``."""

    first: str
    next: str | None
    """None if a reply has only one call."""
    last: str
    arguments: Literals | Tags = JSON
    envelope: Markers | None = None
    """The start and the end of a JSON object that holds both the name and the arguments."""

    def head(self, is_first: bool) -> str:
        """All that comes before a call's arguments, and after those of the call before."""
        opener, closer = self.envelope or Markers()
        return self.first + opener if is_first else closer + (self.next or self.last + self.first) + opener

    @property
    def tail(self) -> str:
        return (self.envelope.closer if self.envelope else "") + self.last

    @property
    def is_bare(self) -> bool:
        """No marker sets it apart from text, so a call must begin the reply and name a tool that was offered."""
        return first_atom(self.head(True)) in ("{", "[", NAME)

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        parts = []
        for index, (name, arguments) in enumerate(calls):
            parts.append(fill(self.head(not index), name=name, id=f"{index:09d}", index=str(index)))
            parts.append(arguments if isinstance(arguments, str) else self.arguments.write(arguments))
        return "".join(parts) + fill(self.tail, id=f"{len(calls) - 1:09d}")

    def markup(self) -> Iterator[str]:
        yield from (self.first, self.next or "", self.last)
        syntax = self.arguments
        yield from (syntax.quote,) if isinstance(syntax, Literals) else (syntax.opener, syntax.closer)


THINK = Markers("<think>", "</think>")


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is reasoning, text and calls, each of which may be missing."""

    reasoning: Markers | None = THINK
    resume: str = ""
    """What follows the reasoning's closer, before the next part's own marker."""
    text: Markers = Markers()
    calls: tuple[CallFormat, ...] = ()
    """A grammar enforces the first. The others are spellings that the model may also use."""
    ignored: tuple[str, ...] = ()
    """Further markup between the parts."""

    @property
    def is_plain(self) -> bool:
        """Its only markup, apart from calls, is the ``<think>`` that programs already know."""
        return self.reasoning in (THINK, None) and not self.text.opener

    def markup(self) -> Iterator[str]:
        yield from (*(self.reasoning or ()), self.resume, *self.text, *self.ignored)
        for form in self.calls:
            yield from form.markup()
