"""Reads a format of calls off the text that a template writes for made-up calls."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from abreast.text.chat import known
from abreast.text.chat.formats import JSON, PYTHON, CallFormat, Literals, Markers, ReplyFormat, Tags
from abreast.text.chat.parser import ReplyParser
from abreast.text.chat.patterns import ID, INDEX, KEY, NAME, TYPE, shared_end, shared_start
from abreast.text.schemas import kind_of

NAMES, IDS = ("probe_first", "probe_second"), ("Probeidaa", "Probeidbb")
_VALUE = "Probevalue"
ARGUMENTS: dict[str, tuple[str, Any]] = {
    "alpha": ("string", _VALUE),
    "bravo": ("string", _VALUE),
    "count": ("integer", 7),
    "flag": ("boolean", True),
    "list": ("array", ["a"]),
    "map": ("object", {"a": "b"}),
}
"""In the order of their keys, since some templates sort them."""
_ONE = {"alpha": _VALUE}
Calls = Callable[..., str]
"""From the arguments of each call to the text of all."""


def call_format(calls: Calls, several: bool) -> CallFormat | None:
    """None if it is of no known shape. What is found must read a call of every type back."""
    one = _with_slots(calls(_ONE))
    shape = _as_literals(one) or _as_tags(calls)
    if shape is None:
        return None
    syntax, written = shape
    backwards = calls({"bravo": _VALUE, "alpha": _VALUE})
    syntax = replace(syntax, sorts_keys=syntax != JSON and backwards.find("alpha") < backwards.find("bravo"))
    first, _, last = one.partition(written)
    two = _with_slots(calls(_ONE, _ONE)) if several else one
    _, *between, end = (two if written in two else one).split(written)
    last = end if end.startswith(last.rstrip()) else last  # DeepSeek-R1's template closes only a list of several
    form = _with_envelope(CallFormat(*_with_indices(first, next(iter(between), None)), last.rstrip(), syntax))
    arguments = {key: value for key, (_, value) in ARGUMENTS.items()}
    schema = {"properties": {key: {"type": kind} for key, (kind, _) in ARGUMENTS.items()}}
    if NAME not in form.head(True):
        return None
    events = ReplyParser(ReplyFormat(calls=(form,)), {NAMES[0]: schema}).feed(calls(arguments), "stop")
    return form if [text for _, text in events] == [NAMES[0], JSON.write(arguments), ""] else None


def _with_slots(text: str) -> str:
    return re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))


def _with_indices(first: str, following: str | None) -> tuple[str, str | None]:
    """A number that goes up from one call to the next is their index."""
    numbers = [re.findall(r"\b\d+\b", it)[-1:] for it in (first, following or "")]
    if following is None or not all(numbers) or int(numbers[0][0]) + 1 != int(numbers[1][0]):
        return first, following
    return re.sub(rf"\b{numbers[0][0]}\b", INDEX, first), re.sub(rf"\b{numbers[1][0]}\b", INDEX, following)


def _as_literals(one: str) -> tuple[Literals, str] | None:
    if found := re.search(rf'\{{\s*"alpha"\s*:\s*"{_VALUE}"\s*\}}', one):
        return JSON, found[0]
    if found := re.search(rf"""\(alpha=(["']){_VALUE}\1\)""", one):
        return PYTHON, found[0]
    found = re.search(rf"\{{alpha:(.+?){_VALUE}\1\}}", one)
    return (Literals(quote=found[1]), found[0]) if found else None


def _as_tags(calls: Calls) -> tuple[Tags, str] | None:
    """Where the tags begin and end shows against a call with no argument, and one with two."""
    two = re.search(rf"^(.*)alpha(.+?){_VALUE}(.*)bravo", _with_slots(calls(_ONE | {"bravo": _VALUE})), re.DOTALL)
    if two is None:
        return None
    head, middle, between = two.groups()
    lead = head[len(shared_start(head, _with_slots(calls({})))) :]
    if not (lead.strip() and between.endswith(lead)):
        lead = shared_end(head, between)
    closer = between.removesuffix(lead)
    if not (lead.strip() and closer.strip()):
        return None
    written = f"{lead}alpha{middle}{_VALUE}{closer.rstrip()}"
    space = closer[len(closer.rstrip()) :]
    written += space if written + space in calls(_ONE) else ""
    escape = known.CDATA if known.CDATA.opener in calls({"alpha": "<a>\n"}) else Markers()
    typed, types = _with_type(calls, middle)
    return Tags(lead + KEY + typed, closer, types, escape), written


def _with_type(calls: Calls, middle: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Some formats name a value's type between its key and itself."""
    values = [*(value for _, value in ARGUMENTS.values()), None]
    after_key = {kind_of(value): calls({"alpha": value}).partition("alpha")[2] for value in values}
    start = shared_start(middle, after_key["number"])
    if start == middle or not (word := re.match(r"\w+", middle[len(start) :])):
        return middle, ()
    types = {kind: "".join(re.findall(r"^\w+", text[len(start) :])) for kind, text in after_key.items()}
    return start + TYPE + middle[len(start) + word.end() :], tuple(types.items())


def _with_envelope(form: CallFormat) -> CallFormat:
    """Sets apart a JSON object that holds the name and the arguments, whose fields a model may reorder."""
    head = re.search(r'\{\s*"[^{}]*:\s*$', form.first)
    tail = re.match(r"[^{}]*\}", form.last)
    if form.arguments != JSON or not (head and tail and NAME in head[0]):
        return form
    following = form.next and form.next.removeprefix(tail[0]).removesuffix(head[0])
    return CallFormat(form.first[: head.start()], following, form.last[tail.end() :], JSON, Markers(head[0], tail[0]))
