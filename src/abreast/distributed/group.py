"""Collectives for users' scripts."""

import contextlib
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from abreast.core.errors import CollectiveError
from abreast.distributed import objects, wire
from abreast.distributed.calls import Call, Calls, OutOfStep, announce, disagreement
from abreast.distributed.transport import HostTransport, PeerLost, Transport, name_ranks
from abreast.distributed.waits import Waits

_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum", "avg": "add"}
_Result = TypeVar("_Result")


class ProcessState:
    """What all groups of one process have in common."""

    def __init__(self) -> None:
        self.gpu_transport: Callable[[Sequence[int]], Transport] | None = None
        self.waits: Waits | None = None
        self.lock = threading.Lock()
        self.broken: str | None = None


class Group:
    """Processes that are all ready to exchange. ``init()`` and ``subgroup`` make one.

    Every rank of a group must make the same calls in the same order, but for ``send`` and ``recv``. A call takes a
    NumPy array or a torch tensor, leaves it unchanged, and returns a new one of the same kind, on the same device and
    without a gradient. ``src`` and ``dst`` are ranks of the group.
    """

    def __init__(self, transport: HostTransport, local_rank: int, device: str, shared: ProcessState) -> None:
        self.rank: int = transport.rank
        self.size: int = transport.size
        self.ranks: tuple[int, ...] = tuple(transport.members)
        """Each member's rank in the world."""
        self.local_rank = local_rank
        """This process's number on its host, in any group."""
        self.device = device
        """``cpu``, or this process's own GPU, such as ``cuda:1``."""
        self._transport, self._shared = transport, shared

    def __repr__(self) -> str:
        return f"<Group: rank {self.rank} of {self.size}, on {self.device}>"

    def all_gather(self, value: Any, axis: int = 0) -> Any:
        """All ranks' values, joined in rank order along ``axis``. Their sizes on that axis may differ."""
        value, fault = wire.checked(value)
        value = value.reshape(1) if value is not None and value.ndim == 0 else value
        axis = _number(axis)
        if value is not None and not (isinstance(axis, int) and -value.ndim <= axis < value.ndim):
            fault = f"axis must be from {-value.ndim} to {value.ndim - 1}."
        parts = self._share("all_gather", value, fault, axis=axis)
        return wire.library(parts[0]).concatenate(parts, axis)

    def all_gather_object(self, value: Any) -> list[Any]:
        """A list of all ranks' objects. They may hold Python's plain data, arrays and tensors. Nothing is pickled."""
        data, fault = objects.encoded(value)
        return [objects.decoded(each, self.device) for each in self._share("all_gather_object", data, fault)]

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """The ``sum``, ``prod``, ``max``, ``min`` or ``avg``. It is taken in rank order, so all get the same bits."""
        value, fault = wire.checked(value)
        return _reduced(self._share("all_reduce", value, _op_fault(op, [value]) or fault, op=op), op)

    def broadcast(self, value: Any = None, src: int = 0) -> Any:
        """The value of rank ``src``. The other ranks pass one of the same shape and dtype, or None."""
        src = _number(src)
        value, fault = (None, None) if value is None and src != self.rank else wire.checked(value)
        (part,) = self._share("broadcast", value, self._rank_fault("src", src) or fault, src=src)
        return part if wire.is_tensor(part) else part.copy()

    def gather(self, value: Any, dst: int = 0) -> list[Any] | None:
        """On ``dst``, a list of all ranks' values, whose sizes may differ on the first axis. Elsewhere None."""
        (value, fault), dst = wire.checked(value), _number(dst)
        return self._deliver("gather", value, [], self._rank_fault("dst", dst) or fault, dst=dst) or None

    def reduce(self, value: Any, dst: int = 0, op: str = "sum") -> Any:
        """On ``dst``, what ``all_reduce`` gives. Elsewhere None."""
        (value, fault), dst = wire.checked(value), _number(dst)
        fault = self._rank_fault("dst", dst) or _op_fault(op, [value]) or fault
        parts = self._deliver("reduce", value, [], fault, dst=dst, op=op)
        return _reduced(parts, op) if parts else None

    def scatter(self, values: Any = None, src: int = 0, like: Any = None) -> Any:
        """This rank's own of the ``values`` of ``src``, one for each rank. Those of other ranks are ignored.

        ``like`` is a value with the shape, dtype and device that are expected.
        """
        src = _number(src)
        values, fault = wire.checked_each(values, self.size) if src == self.rank else ([], None)
        like, other = (None, None) if like is None else wire.checked(like)
        return self._deliver("scatter", like, values, self._rank_fault("src", src) or fault or other, src=src)[0]

    def reduce_scatter(self, values: Any, op: str = "sum") -> Any:
        """Each rank gives a value for each rank, and gets the reduction of those that are for it."""
        values, fault = wire.checked_each(values, self.size)
        return _reduced(self._deliver("reduce_scatter", None, values, _op_fault(op, values) or fault, op=op), op)

    def all_to_all(self, values: Any) -> list[Any]:
        """Each rank gives a value for each rank, and gets those that are for it. Sizes may differ on the first axis."""
        return self._deliver("all_to_all", None, *wire.checked_each(values, self.size))

    alltoall = all_to_all

    def send(self, value: Any, dst: int) -> None:
        """Waits until ``dst`` has called ``recv``. No other rank takes part."""
        value, fault = wire.checked(value)
        self._deliver("send", value, [], fault, dst=self._peer("dst", dst))

    def recv(self, src: int, like: Any = None) -> Any:
        """What ``src`` sends. ``like`` is a value with the shape, dtype and device that are expected."""
        like, fault = (None, None) if like is None else wire.checked(like)
        return self._deliver("recv", like, [], fault, src=self._peer("src", src))[0]

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._run(Call("barrier", list(self.ranks), {}), lambda calls: None)

    def subgroup(self, ranks: Iterable[int]) -> "Group | None":
        """A group of these ranks, numbered in this order. Every rank calls it, and those outside get None."""
        listed = [_number(rank) for rank in ranks] if isinstance(ranks, Iterable) else []
        valid = all(isinstance(rank, int) and 0 <= rank < self.size for rank in listed)
        fault = None
        if not (listed and valid and len(set(listed)) == len(listed)):
            fault = f"ranks must be a list of different ranks of this group, from 0 to {self.size - 1}."

        def agree(calls: Calls) -> None:
            lists = [call.options["ranks"] for call in calls.values()]
            if any(lists[rank] != own for own in lists for rank in own):
                raise disagreement(self._transport, calls, "All the ranks that a list names must pass that same list.")

        shown = listed if isinstance(ranks, Iterable) else ranks
        self._run(Call("subgroup", list(self.ranks), {"ranks": shown}, None, fault), agree)
        if self.rank not in listed:
            return None
        return Group(self._transport.among(listed), self.local_rank, self.device, self._shared)

    def _rank_fault(self, name: str, rank: Any) -> str | None:
        valid = isinstance(rank, int) and 0 <= rank < self.size
        return None if valid else f"{name} must be a rank of this group, from 0 to {self.size - 1}."

    def _peer(self, name: str, rank: Any) -> Any:
        """With no peer there is nobody to tell, so this rank alone gets the error."""
        rank = _number(rank)
        if self._rank_fault(name, rank) or rank == self.rank:
            raise CollectiveError(
                f"rank {self.ranks[self.rank]} passed {name}={rank!r}. It must be another rank of this "
                f"group, in which this one is {self.rank} of 0 to {self.size - 1}."
            )
        return rank

    def _form(self, value: Any) -> wire.Form:
        form = wire.form_of(value)
        through_host = form.place == "cuda" and self._shared.gpu_transport is None
        return dataclasses.replace(form, place="cpu") if through_host else form

    def _transport_for(self, calls: Calls) -> Transport:
        """Between the ranks that take part: the GPUs' own, if every value is on one."""
        forms = [form for call in calls.values() for form in (call.form, *call.parts) if form]
        if self._shared.gpu_transport and all(form.place == "cuda" for form in forms):
            return self._shared.gpu_transport(tuple(self.ranks[rank] for rank in calls))
        return self._transport.among(list(calls))

    def _bytes(self, value: Any, transport: Transport) -> Any:
        if isinstance(transport, HostTransport):
            return np.empty(0, np.uint8) if value is None else wire.to_bytes(value, on_gpu=False)
        import torch

        flat = torch.empty(0, dtype=torch.uint8) if value is None else wire.to_bytes(value, on_gpu=True)
        return flat.to(self.device)

    def _value(self, data: Any, form: wire.Form, like: Any) -> Any:
        """Of the kind of ``like``, or else of the sender's kind."""
        if like is None:
            return wire.from_bytes(data, form, form.device(self.device))
        return wire.from_bytes(data, form, like.device if wire.is_tensor(like) else None)

    def _share(self, name: str, value: Any, fault: str | None, **options: Any) -> list[Any]:
        """Gives every rank the values of all ranks, or that of ``src`` alone."""

        def move(calls: Calls) -> list[Any]:
            forms = {rank: call.form for rank, call in calls.items() if call.form and options.get("src", rank) == rank}
            transport, sizes = self._transport_for(calls), [forms[it].bytes if it in forms else 0 for it in calls]
            pieces = transport.gather(self._bytes(value if self.rank in forms else None, transport), sizes)
            return [self._value(pieces[rank], form, value) for rank, form in forms.items()]

        form = None if value is None else self._form(value)
        return self._run(Call(name, list(self.ranks), options, form, fault), move)

    def _deliver(self, name: str, value: Any, parts: list[Any], fault: str | None, **options: Any) -> list[Any]:
        """Sends each rank its own of the ``parts``, or ``value`` to ``dst``. Returns what came, in rank order.

        Without a ``dst``, a ``value`` is like the one that is expected.
        """

        def move(calls: Calls) -> list[Any]:
            outgoing = {options["dst"]: value} if "dst" in options else dict(enumerate(parts))
            forms = [
                call.parts[self.rank] if call.parts else call.form if call.options.get("dst") == self.rank else None
                for call in calls.values()
            ]
            transport = self._transport_for(calls)
            pieces = [self._bytes(outgoing.get(rank), transport) for rank in calls]
            if isinstance(transport, HostTransport):  # this rank's own result must not be a view of its argument
                pieces[transport.rank] = pieces[transport.rank].copy()
            pieces = transport.exchange(pieces, [form.bytes if form else 0 for form in forms])
            like = parts[self.rank] if value is None and parts else value
            return [self._value(piece, form, like) for piece, form in zip(pieces, forms, strict=True) if form]

        form, forms = None if value is None else self._form(value), list(map(self._form, parts))
        return self._run(Call(name, list(self.ranks), options, form, fault, forms), move)

    def _run(self, call: Call, then: Callable[[Calls], _Result]) -> _Result:
        shared = self._shared
        with shared.lock:
            if shared.broken:
                raise CollectiveError(f"{call} cannot run, since {shared.broken}")
            shared.broken = f"an earlier {call.name} was cut short."
            try:
                result = then(announce(self._transport, call, shared.waits))
            except PeerLost as error:
                shared.broken = f"in an earlier {call.name}, {error}"
                raise PeerLost(f"rank {self.ranks[self.rank]} called {call}, but {error}") from None
            except OutOfStep as error:
                shared.broken = f"earlier, {error}"
                raise
            except CollectiveError:  # all ranks have raised it, and are still in step
                shared.broken = None
                raise
            shared.broken = None
            return result


def from_world(group: Group, call: str, option: str, rank: Any) -> int:
    """A rank of the world as one of the group. A wrong one is refused as it was given, and the other ranks are told."""
    rank, paired = _number(rank), call in ("send", "recv")
    allowed = [each for each in group.ranks if not (paired and each == group.ranks[group.rank])]
    if not (isinstance(rank, int) and rank in allowed):
        fault = f"{option} is a rank of the world, and must be {'another ' if paired else ''}one of this group: "
        fault += f"{name_ranks(group.ranks)}."
        if paired:  # with no peer there is nobody to tell
            raise CollectiveError(f"rank {group.ranks[group.rank]} called {call}({option}={rank!r}). {fault}")
        group._run(Call(call, list(group.ranks), {option: rank}, None, fault), lambda calls: None)
    return group.ranks.index(rank)


def _number(value: Any) -> Any:
    with contextlib.suppress(TypeError):
        return operator.index(value)
    return value


def _op_fault(op: Any, values: Sequence[Any]) -> str | None:
    if not (isinstance(op, str) and op in _REDUCTIONS):
        return f"op must be one of {', '.join(_REDUCTIONS)}."
    dtypes = [wire.form_of(value).dtype for value in values if value is not None]
    whole = any("float" not in dtype and "complex" not in dtype for dtype in dtypes)
    return "avg needs a floating-point dtype." if op == "avg" and whole else None


def _reduced(parts: list[Any], op: str) -> Any:
    library = wire.library(parts[0])
    total = functools.reduce(getattr(library, _REDUCTIONS[op]), parts)
    total = total / len(parts) if op == "avg" else total
    return np.array(total) if library is np else total
