"""Collectives for users' scripts. Each is one gather over a transport."""

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from abreast.core.errors import CollectiveError, brief
from abreast.distributed import values
from abreast.distributed.calls import Call, OutOfStep, announce, disagreement
from abreast.distributed.transport import HostTransport, PeerLost, Transport

_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class ProcessState:
    """What all groups of one process have in common."""

    def __init__(self) -> None:
        self.gpu_transport: Callable[[Sequence[int]], Transport] | None = None
        self.lock = threading.Lock()
        self.broken: str | None = None


class Group:
    """Processes that are all ready to exchange. ``init()`` and ``subgroup`` make one.

    Every rank of a group must make the same calls in the same order. A call takes a NumPy array or a torch tensor,
    leaves it unchanged, and returns a new one of the same kind, on the same device and without a gradient.
    """

    def __init__(self, transport: HostTransport, local_rank: int, device: str, shared: ProcessState) -> None:
        self.rank: int = transport.rank
        self.size: int = transport.size
        self.local_rank = local_rank
        """This process's number on its host, in any group."""
        self.device = device
        """``cpu``, or this process's own GPU, such as ``cuda:1``."""
        self._transport, self._shared = transport, shared

    def __repr__(self) -> str:
        return f"<Group: rank {self.rank} of {self.size}, on {self.device}>"

    def all_gather(self, value: Any, axis: int = 0) -> Any:
        """All ranks' values, joined in rank order along ``axis``. Their sizes on that axis may differ."""
        value, fault = _check(value)
        value = value.reshape(1) if value is not None and value.ndim == 0 else value
        axis = _number(axis)
        if value is not None and not (isinstance(axis, int) and -value.ndim <= axis < value.ndim):
            fault = f"axis must be from {-value.ndim} to {value.ndim - 1}."
        parts = self._exchange("all_gather", value, fault, axis=axis)
        return values.library(parts[0]).concatenate(parts, axis)

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """The ``sum``, ``prod``, ``max`` or ``min`` over ranks. It is taken in rank order, so all get the same bits."""
        value, fault = _check(value)
        if not (isinstance(op, str) and op in _REDUCTIONS):
            fault = f"op must be one of {', '.join(_REDUCTIONS)}."
        first, *others = self._exchange("all_reduce", value, fault, op=op)
        library = values.library(first)
        total = functools.reduce(getattr(library, _REDUCTIONS[op]), others, first)
        return np.array(total) if library is np else total

    def broadcast(self, value: Any = None, src: int = 0) -> Any:
        """The value of rank ``src``. The other ranks pass one of the same shape and dtype, or None."""
        src = _number(src)
        value, fault = (None, None) if value is None and src != self.rank else _check(value)
        if not (isinstance(src, int) and 0 <= src < self.size):
            fault = f"src must be a rank of this group, from 0 to {self.size - 1}."
        (part,) = self._exchange("broadcast", value, fault, src=src)
        return part if values.is_tensor(part) else part.copy()

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._run(Call("barrier", list(self._transport.members), {}), lambda calls: None)

    def subgroup(self, ranks: Iterable[int]) -> "Group | None":
        """A group of these ranks, numbered in this order. Every rank calls it, and those outside get None."""
        listed = [_number(rank) for rank in ranks] if isinstance(ranks, Iterable) else []
        valid = all(isinstance(rank, int) and 0 <= rank < self.size for rank in listed)
        fault = None
        if not (listed and valid and len(set(listed)) == len(listed)):
            fault = f"ranks must be a list of different ranks of this group, from 0 to {self.size - 1}."

        def agree(calls: list[Call]) -> None:
            lists = [call.options["ranks"] for call in calls]
            if any(lists[rank] != own for own in lists for rank in own):
                raise disagreement(self._transport, calls, "All the ranks that a list names must pass that same list.")

        shown = listed if isinstance(ranks, Iterable) else ranks
        self._run(Call("subgroup", list(self._transport.members), {"ranks": shown}, None, fault), agree)
        if self.rank not in listed:
            return None
        return Group(self._transport.among(listed), self.local_rank, self.device, self._shared)

    def _exchange(self, name: str, value: Any, fault: str | None, **options: Any) -> list[Any]:
        """The values of all ranks, or that of ``src`` alone."""
        members = self._transport.members

        def move(calls: list[Call]) -> list[Any]:
            senders = [options["src"]] if "src" in options else range(self.size)
            forms = {rank: form for rank in senders if (form := calls[rank].form)}
            gpu_transport = self._shared.gpu_transport
            on_gpu = gpu_transport is not None and all(call.form and call.form.place == "cuda" for call in calls)
            transport = gpu_transport(tuple(members)) if gpu_transport and on_gpu else self._transport
            piece = np.empty(0, np.uint8) if value is None else values.to_bytes(value, on_gpu)
            sizes = [forms[rank].bytes if rank in forms else 0 for rank in range(self.size)]
            pieces = transport.gather(piece[: sizes[self.rank]], sizes)
            if value is None:  # the result is then of the sender's kind
                device = {"numpy": None, "cpu": "cpu"}.get(forms[senders[0]].place, self.device)
            else:
                device = value.device if values.is_tensor(value) else None
            return [values.from_bytes(pieces[rank], form, device) for rank, form in forms.items()]

        form = None if value is None else values.form_of(value)
        if form and form.place == "cuda" and self._shared.gpu_transport is None:  # so that all go through the host
            form = dataclasses.replace(form, place="cpu")
        parts: list[Any] = self._run(Call(name, list(members), options, form, fault), move)
        return parts

    def _run(self, call: Call, then: Callable[[list[Call]], Any]) -> Any:
        shared = self._shared
        with shared.lock:
            if shared.broken:
                raise CollectiveError(f"{call} cannot run, since {shared.broken}")
            shared.broken = f"an earlier {call.name} was cut short."
            try:
                result = then(announce(self._transport, call))
            except PeerLost as error:
                shared.broken = f"in an earlier {call.name}, {error}"
                raise PeerLost(f"rank {self._transport.members[self.rank]} called {call}, but {error}") from None
            except OutOfStep as error:
                shared.broken = f"earlier, {error}"
                raise
            except CollectiveError:  # all ranks have raised it, and are still in step
                shared.broken = None
                raise
            shared.broken = None
            return result


def _check(value: Any) -> tuple[Any, str | None]:
    """A rank with a bad value still takes part, so that the others hear of it."""
    try:
        return values.plain(value), None
    except (TypeError, ValueError, RuntimeError):
        return None, f"The value must be numbers, as a NumPy array or a torch tensor, not {brief(value)}."


def _number(value: Any) -> Any:
    try:
        return operator.index(value)
    except TypeError:
        return value
