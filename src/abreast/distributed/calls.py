"""Ranks tell each other what they called before any data moves. So a disagreement is an error, and not a hang."""

import dataclasses
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from abreast.core.errors import CollectiveError
from abreast.distributed.transport import HostTransport, name_ranks
from abreast.distributed.waits import Waits
from abreast.distributed.wire import Form

_PEER_OPTIONS = {"send": "dst", "recv": "src"}
_EVERYONE = -1


@dataclass(frozen=True)
class Call:
    name: str
    members: list[int]
    options: dict[str, Any]
    form: Form | None = None
    """Of the value that this rank gives, or else of the one that it expects."""
    fault: str | None = None
    """Why this rank's own arguments cannot work."""
    parts: list[Form] = field(default_factory=list)
    """Of its values, if it gives one for each rank."""

    def __str__(self) -> str:
        values = [f"[{', '.join(map(str, self.parts))}]"] if self.parts else []
        values += [str(self.form)] if self.form else []
        if self.name == "all_gather_object":  # its form is that of the encoding, which the caller never sees
            values = [] if self.fault else ["..."]
        return f"{self.name}({', '.join([*values, *(f'{name}={value!r}' for name, value in self.options.items())])})"

    @property
    def peer(self) -> int | None:
        """The other rank of a ``send`` or a ``recv``."""
        return self.options[_PEER_OPTIONS[self.name]] if self.name in _PEER_OPTIONS else None

    def signature(self) -> Any:
        """What must be the same on all ranks."""
        shape = self.form and self.form.shape
        if self.name == "all_gather" and shape:
            axis = self.options["axis"] % len(shape)
            return self.name, self.members, axis, self.form and self.form.dtype, shape[:axis] + shape[axis + 1 :]
        return self.name, self.members, {} if self.name == "subgroup" else self.options


Calls = dict[int, Call]
"""By the rank in the group."""


class OutOfStep(CollectiveError):
    """Some ranks may not know of this error, and their messages can no longer be told apart."""


def announce(transport: HostTransport, call: Call, waits: Waits | None) -> Calls:
    """Returns the calls of all the ranks that take part, or raises the same error on each of them."""
    text = np.frombuffer(json.dumps(dataclasses.asdict(call), default=repr).encode(), np.uint8)
    lengths = _meet(transport, call, len(text), waits)
    ranks = sorted(lengths)
    texts = transport.among(ranks).gather(text, [lengths[rank] for rank in ranks])
    calls = {rank: _parse(json.loads(each.tobytes())) for rank, each in zip(ranks, texts, strict=True)}
    if any(set(each.members) != set(call.members) for each in calls.values()):
        raise OutOfStep(str(disagreement(transport, calls, "Every rank must call the same groups in the same order.")))
    faults = {each.fault: None for each in calls.values() if each.fault}
    if rule := " ".join(faults) or _other_call(list(calls.values())) or _other_form(list(calls.values())):
        raise disagreement(transport, calls, rule)
    return calls


def _parse(fields: dict[str, Any]) -> Call:
    form, parts = fields.pop("form"), fields.pop("parts")
    return Call(**fields, form=form and Form(**form), parts=[Form(**each) for each in parts])


def _meet(transport: HostTransport, call: Call, length: int, waits: Waits | None) -> dict[int, int]:
    """The ranks that take part, each with the length of its announcement.

    ``send`` and ``recv`` meet their peer alone. But if the peer is meeting the whole group, so must they.
    """
    members, group = transport.members, zlib.crc32(str(sorted(call.members)).encode())
    own, peer = members[transport.rank], _EVERYONE if call.peer is None else members[call.peer]
    header = np.array([length, group, peer], np.int64).view(np.uint8)

    def headers(ranks: Sequence[int]) -> dict[int, list[int]]:
        pieces = transport.among(ranks).gather(header, [len(header)] * len(ranks))
        return {rank: piece.view(np.int64).tolist() for rank, piece in zip(ranks, pieces, strict=True)}

    if call.peer is None:
        met = headers(range(transport.size))
    else:
        if waits and (circle := waits.begin(own, peer)):
            chain = ", which waits for ".join(f"rank {rank}" for rank in [*circle[1:], own])
            raise OutOfStep(
                f"rank {own} called {call}, and so waits for {chain}. send and recv each wait for the other, so one "
                "rank of a ring must call them in the opposite order."
            )
        met = headers([transport.rank, call.peer])
        if waits:
            waits.end(own, peer)
        if met[call.peer][1] == group and met[call.peer][2] != own:
            met |= headers([rank for rank in range(transport.size) if rank != call.peer])
    return {rank: words[0] for rank, words in met.items()}


def _other_call(calls: list[Call]) -> str | None:
    """The rule that the calls break by their names or options, if any."""
    names, one_group = sorted(each.name for each in calls), all(each.members == calls[0].members for each in calls)
    if names == ["recv", "send"] and one_group:
        return None
    if _PEER_OPTIONS.keys() & names:
        return "A send needs a recv on its dst, and a recv a send on its src, as that rank's next call on that group."
    if all(each.signature() == calls[0].signature() for each in calls):
        return None
    if set(names) == {"all_gather"} and one_group:
        return "all_gather needs one dtype and one axis, and sizes may differ on that axis alone."
    return "Every rank of a group must make the same calls, in the same order, with the same arguments."


def _other_form(calls: list[Call]) -> str | None:
    """The rule that like calls break by their shapes or dtypes, if any."""
    name, forms = calls[0].name, [each.form for each in calls if each.form]
    if name in ("gather", "scatter", "all_to_all"):
        given = forms if name == "gather" else [part for each in calls for part in each.parts]
        if len({(form.dtype, len(form.shape), *form.shape[1:]) for form in given}) > 1:
            return f"{name} needs one dtype, and sizes may differ on the first axis alone."
    if name == "scatter":
        parts = calls[calls[0].options["src"]].parts
        if any(each.form and str(each.form) != str(part) for each, part in zip(calls, parts, strict=True)):
            return "A rank that expects a shape and dtype must be sent just those."
    if name == "reduce_scatter" and len({tuple(map(str, each.parts)) for each in calls}) > 1:
        return "reduce_scatter needs the same shapes and dtypes on every rank."
    if name in ("all_reduce", "reduce", "broadcast", "send", "recv") and len(set(map(str, forms))) > 1:
        if name in _PEER_OPTIONS:
            return "A rank that expects a shape and dtype must be sent just those."
        return f"{name} needs the same shape and dtype on every rank."
    return None


def disagreement(transport: HostTransport, calls: Calls, rule: str) -> CollectiveError:
    one_group = len({tuple(call.members) for call in calls.values()}) == 1
    callers: dict[str, list[int]] = {}
    for rank, call in calls.items():
        said = str(call) + ("" if one_group else f" on the group {call.members}")
        callers.setdefault(said, []).append(transport.members[rank])
    who = "; ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in callers.items())
    return CollectiveError(f"{who}. {rule}")
