"""Collectives for users' scripts. ``init`` joins the processes that a launcher started, ours or torchrun."""

import contextlib
import dataclasses
import functools
import operator
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from abreast.core.errors import CollectiveError, ConfigError
from abreast.distributed import gloo, nccl, network, wire
from abreast.distributed.launch import LAUNCHED, SEGMENT, identify
from abreast.distributed.rendezvous import Rendezvous
from abreast.distributed.transport import HostTransport, PeerLost, Transport, torch_distributed
from abreast.distributed.wire import Call, OutOfStep, announce, disagreement
from abreast.options.kinds import real, whole
from abreast.system.children import die_with_parent
from abreast.system.gpus import count_gpus

_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_lock = threading.Lock()
_world: "Group | None" = None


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
        value, fault = wire.checked(value)
        value = value.reshape(1) if value is not None and value.ndim == 0 else value
        axis = _number(axis)
        if value is not None and not (isinstance(axis, int) and -value.ndim <= axis < value.ndim):
            fault = f"axis must be from {-value.ndim} to {value.ndim - 1}."
        parts = self._exchange("all_gather", value, fault, axis=axis)
        return wire.library(parts[0]).concatenate(parts, axis)

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """The ``sum``, ``prod``, ``max`` or ``min`` over ranks. It is taken in rank order, so all get the same bits."""
        value, fault = wire.checked(value)
        if not (isinstance(op, str) and op in _REDUCTIONS):
            fault = f"op must be one of {', '.join(_REDUCTIONS)}."
        first, *others = self._exchange("all_reduce", value, fault, op=op)
        library = wire.library(first)
        total = functools.reduce(getattr(library, _REDUCTIONS[op]), others, first)
        return np.array(total) if library is np else total

    def broadcast(self, value: Any = None, src: int = 0) -> Any:
        """The value of rank ``src``. The other ranks pass one of the same shape and dtype, or None."""
        src = _number(src)
        value, fault = (None, None) if value is None and src != self.rank else wire.checked(value)
        if not (isinstance(src, int) and 0 <= src < self.size):
            fault = f"src must be a rank of this group, from 0 to {self.size - 1}."
        (part,) = self._exchange("broadcast", value, fault, src=src)
        return part if wire.is_tensor(part) else part.copy()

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
            piece = np.empty(0, np.uint8) if value is None else wire.to_bytes(value, on_gpu)
            sizes = [forms[rank].bytes if rank in forms else 0 for rank in range(self.size)]
            pieces = transport.gather(piece[: sizes[self.rank]], sizes)
            if value is None:  # the result is then of the sender's kind
                device = {"numpy": None, "cpu": "cpu"}.get(forms[senders[0]].place, self.device)
            else:
                device = value.device if wire.is_tensor(value) else None
            return [wire.from_bytes(pieces[rank], form, device) for rank, form in forms.items()]

        form = None if value is None else wire.form_of(value)
        if form and form.place == "cuda" and self._shared.gpu_transport is None:  # so that all go through the host
            form = dataclasses.replace(form, place="cpu")
        return list(self._run(Call(name, list(members), options, form, fault), move))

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


def _number(value: Any) -> Any:
    with contextlib.suppress(TypeError):
        return operator.index(value)
    return value


def init(timeout: float | None = None) -> Group:
    """The group of all processes, once all have called this. Without a launcher, that is this process alone.

    ``timeout`` is how many seconds a rank waits for another: by default 120 here, and 600 in a collective.
    Later calls return the same group.
    """
    global _world
    if timeout is not None:
        timeout = real(0, 1e6, above=True).check("timeout", timeout, ConfigError)
    with _lock:
        _world = _world or _join(timeout or 120.0, timeout or 600.0)
        return _world


def _variable(name: str, default: int | None, low: int, high: int | None = None) -> int:
    text = os.environ.get(name, default)
    if text is None:
        raise ConfigError(f"WORLD_SIZE is set, but {name} is not. Start the script with `abreast launch`, or set it.")
    with contextlib.suppress(ValueError):
        text = int(text)
    return int(whole(low, high).check(name, text, ConfigError))


def _join(join_timeout: float, timeout: float) -> Group:
    if os.environ.get(LAUNCHED):  # a shell script between the launcher and this process does not pass its death on
        die_with_parent()
    size = _variable("WORLD_SIZE", 1, 1)
    rank = _variable("RANK", None, 0, size - 1) if size > 1 else 0
    local_rank = _variable("LOCAL_RANK", rank, 0) if size > 1 else 0
    local_size = _variable("LOCAL_WORLD_SIZE", local_rank + 1, 1) if size > 1 else 1
    rendezvous, device, state = Rendezvous(rank, size, timeout, None), "cpu", ProcessState()
    if size > 1 and (segment := os.environ.get(SEGMENT)):
        rendezvous.segment = int(segment.partition(":")[0])
        if identify(rendezvous.segment) != segment:
            raise ConfigError(
                "This process has a rank's variables, but was not started by the launcher itself. Call init() in the "
                "script, not in a process that the script starts."
            )
    elif count_gpus() >= local_size:
        import torch

        torch.cuda.set_device(device := f"cuda:{local_rank}")
    if size > 1 and rendezvous.segment is None:
        _meet_at_master(rendezvous, join_timeout)
        if device != "cpu":
            nccl.prepare_environment(rendezvous.address, local_size)
            state.gpu_transport = functools.cache(rendezvous.gpu_transport)
    transport = rendezvous.host_transport()
    world = Group(transport, local_rank, device, state)
    # Over shared memory, this barrier is the join. Otherwise it keeps rank 0 and its store alive for the others.
    transport.timeout = timeout if rendezvous.segment is None else join_timeout
    world.barrier()
    transport.timeout = timeout
    return world


def _meet_at_master(rendezvous: Rendezvous, timeout: float) -> None:
    if not os.environ.get("MASTER_ADDR"):
        raise ConfigError("WORLD_SIZE is set, but MASTER_ADDR is not. Start the script with `abreast launch`.")
    master = os.environ["MASTER_ADDR"], _variable("MASTER_PORT", None, 1, 65535)
    network.chosen_interface(gloo.INTERFACE)
    hosted = rendezvous.rank > 0 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    (rendezvous.join_store if hosted else rendezvous.host_store)(master, timeout)
    prefix = f"abreast/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    rendezvous.store = torch_distributed().PrefixStore(prefix, rendezvous.store)
    rendezvous.address = network.address_towards(master[0])
    rendezvous.wait_for_all(timeout)
