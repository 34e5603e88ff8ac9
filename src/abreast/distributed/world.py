"""``init`` joins the processes that a launcher started, ours or torchrun."""

import contextlib
import functools
import os
import threading

from abreast.core.errors import ConfigError
from abreast.distributed import gloo, nccl, network
from abreast.distributed.group import Group, ProcessState
from abreast.distributed.rendezvous import Rendezvous
from abreast.distributed.script_ranks import LAUNCHED, SEGMENT, identify
from abreast.distributed.shared import SharedMemory
from abreast.distributed.transport import torch_distributed
from abreast.distributed.waits import SharedWaits, StoredWaits
from abreast.options.kinds import real, whole
from abreast.system.children import die_with_parent
from abreast.system.gpus import count_gpus

_lock = threading.Lock()
_world: Group | None = None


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
        master = _meet_at_master(rendezvous, join_timeout)
        state.waits = StoredWaits(rendezvous.store, master) if size > 2 else None
        if device != "cpu":
            nccl.prepare_environment(rendezvous.address, local_size)
            state.gpu_transport = functools.cache(rendezvous.gpu_transport)
    transport = rendezvous.host_transport()
    if isinstance(transport, SharedMemory):
        state.waits = SharedWaits(transport.waits)
    world = Group(transport, local_rank, device, state)
    # Over shared memory, this barrier is the join. Otherwise it keeps rank 0 and its store alive for the others.
    transport.timeout = timeout if rendezvous.segment is None else join_timeout
    world.barrier()
    transport.timeout = timeout
    return world


def _meet_at_master(rendezvous: Rendezvous, timeout: float) -> network.Address:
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
    return master
