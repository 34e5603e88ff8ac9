"""Joins the processes that a launcher started, ours or torchrun."""

import contextlib
import os
import threading
from collections.abc import Mapping, Sequence

from abreast.core.errors import ConfigError
from abreast.core.step import Array
from abreast.distributed import gloo, nccl, network, store
from abreast.distributed.group import Group, new_world
from abreast.distributed.segment import LAUNCHED, SEGMENT, identify
from abreast.distributed.shared import SharedMemory
from abreast.distributed.transport import HostTransport, Transport
from abreast.options.kinds import real, whole
from abreast.system.children import die_with_parent
from abreast.system.gpus import count_gpus

_JOIN_SECONDS = 120.0
_lock = threading.Lock()
_world: Group | None = None


class _Alone(HostTransport):
    name = "nothing"

    def _swap(self, piece: Array, readers: Sequence[int], arrivals: Mapping[int, Array]) -> None:
        assert not readers and not arrivals


def init(timeout: float | None = None) -> Group:
    """The group of all processes, once all have called this. Without a launcher, that is this process alone.

    ``timeout`` is how many seconds a rank waits for another: by default 120 here, and 600 in a collective.
    Later calls return the same group.
    """
    global _world
    waits = (
        (_JOIN_SECONDS, 600.0)
        if timeout is None
        else (real(0, 1e6, above=True).check("timeout", timeout, ConfigError),) * 2
    )
    with _lock:
        _world = _world or _join(*waits)
        return _world


def _variable(name: str, default: int | None, low: int, high: int | None = None) -> int:
    text = os.environ.get(name, default)
    if text is None:
        raise ConfigError(f"WORLD_SIZE is set, but {name} is not. Start the script with `abreast launch`, or set it.")
    with contextlib.suppress(ValueError):
        text = int(text)
    return int(whole(low, high).check(name, text, ConfigError))


def _join(patience: float, timeout: float) -> Group:
    if os.environ.get(LAUNCHED):  # a shell script between the launcher and this process does not pass its death on
        die_with_parent()
    size = _variable("WORLD_SIZE", 1, 1)
    rank = _variable("RANK", None, 0, size - 1) if size > 1 else 0
    local_rank = _variable("LOCAL_RANK", rank, 0) if size > 1 else 0
    neighbours = _variable("LOCAL_WORLD_SIZE", local_rank + 1, 1) if size > 1 else 1
    device, segment = "cpu", os.environ.get(SEGMENT) if size > 1 else None
    if segment:
        descriptor = int(segment.partition(":")[0])
        if identify(descriptor) != segment:
            raise ConfigError(
                "This process has a rank's variables, but was not started by the launcher itself. Call init() in the "
                "script, not in a process that the script starts."
            )
        transport: HostTransport = SharedMemory(descriptor, rank, size, patience)
    elif count_gpus() >= neighbours:
        import torch

        device = f"cuda:{local_rank}"
        torch.cuda.set_device(device)
    if size == 1:
        return new_world(_Alone(0, 1, timeout), 0, device)
    if segment:
        world = new_world(transport, local_rank, device)
        world.barrier()
        transport.timeout = timeout
        return world

    if not os.environ.get("MASTER_ADDR"):
        raise ConfigError("WORLD_SIZE is set, but MASTER_ADDR is not. Start the script with `abreast launch`.")
    master = os.environ["MASTER_ADDR"], _variable("MASTER_PORT", None, 1, 65535)
    network.chosen_interface(gloo.INTERFACE)
    hosted = rank > 0 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    keys = (store.join_store if hosted else store.host_store)(master, patience)
    keys = store.torch_distributed().PrefixStore(f"abreast/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", keys)
    own = store.roll_call(keys, rank, size, network.address_towards(master[0]), patience)

    def join_gpus(members: Sequence[int]) -> Transport:
        return nccl.Nccl(nccl.nccl_group(keys, str(members), members.index(rank), len(members), timeout))

    if device != "cpu":
        nccl.prepare_environment(own, neighbours)
    transport = gloo.Gloo(keys, rank, size, own, timeout)
    world = new_world(transport, local_rank, device, join_gpus if device != "cpu" else None)
    world.barrier()  # rank 0 holds the store, and must not end while others still need it
    return world
