"""The one stream of events that a chat reply is. Each API only formats it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "text", "call", "arguments", "called"]


class Event(NamedTuple):
    """``call`` has a tool's name. ``arguments`` follow, and join to a JSON object if ``called`` then comes."""

    kind: Kind
    text: str = ""


@dataclass
class Call:
    name: str
    arguments: str = ""
    is_whole: bool = False


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)


def joined(events: Iterable[Event]) -> Parts:
    """Of a whole reply."""
    parts = Parts()
    for kind, text in events:
        if kind == "reasoning":
            parts.reasoning += text
        elif kind == "text":
            parts.text += text
        elif kind == "call":
            parts.calls.append(Call(text))
        else:
            parts.calls[-1].arguments += text
            parts.calls[-1].is_whole = kind == "called"
    return parts
