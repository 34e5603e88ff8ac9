"""The limits on memory, each with the setting that lifts it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from abreast.backends.base import LocalExecutor
from abreast.core.sizes import MIB, format_size, round_up
from abreast.distributed.transport import name_ranks
from abreast.options.config import EngineConfig
from abreast.system import host

PYTHON_BYTES = 24 * MIB
"""Python's objects in a step, the allocator's slack, and the rounding up to huge pages."""
_USUAL_PROCESS = 128 * MIB
"""Python and its libraries. A share of the device counts this fixed figure, so that the plan is the same each time."""
_GRAIN = 8 * MIB
"""A process's own size is counted in these, since it differs a little from run to run."""


@dataclass(frozen=True)
class Site:
    """Where a rank runs, and the sizes of its share."""

    machine: str
    memory: host.Memory
    device: host.Memory | None
    """None where the weights and KV cache are in the process's own memory."""
    resident: int
    weights: int
    least: int
    """Of the weights, when as much as possible is streamed."""
    pages: Sequence[int]
    """The bytes of one page in each group of the KV cache."""
    state: int = 0
    """The bytes of one slot of recurrent state."""
    host: str | None = None
    """For messages. None if the rank is the caller's own process."""
    adapters: int = 0
    """The bytes of the slots for LoRA adapters."""
    maps: int | None = None
    """An earlier site, of another replica, whose file of weights this one maps too unless they are streamed."""

    @classmethod
    def of(cls, executor: LocalExecutor) -> "Site":
        sizes = executor.footprint.weights, executor.footprint.least, executor.footprint.pages
        place = host.machine(), host.memory(), executor.device_memory(), host.resident_bytes()
        return cls(*place, *sizes, executor.program.state_bytes, adapters=executor.footprint.adapters)


@dataclass(frozen=True)
class Ceiling:
    name: str
    limit: int
    taken: int
    """By the processes themselves, before the engine allocates."""
    fix: Callable[[int], str | None]
    """From the bytes that the engine needs to the setting that grants them, if there is one."""
    ranks: Sequence[int]
    """Whose weights, KV cache and scratch count against it."""
    on_host: bool
    """Whether requests, results and the scheduler's records of pages do."""
    whose: str = ""
    fillable: float = 15 / 16
    """The most that the KV cache takes of what is spare under it."""


def name_sites(config: EngineConfig, indices: Sequence[int]) -> str:
    """Sites are numbered through all replicas, while ranks count from 0 in each."""
    size = config.world_size
    if config.data_parallel_size == 1:
        return name_ranks(indices)
    ranks = {replica: [it % size for it in own] for replica, own in itertools.groupby(indices, lambda it: it // size)}
    if all(len(own) == size for own in ranks.values()):
        return name_ranks(list(ranks), "replica")
    return " and ".join(f"{name_ranks(own)} of replica {replica}" for replica, own in ranks.items())


def ceilings(config: EngineConfig, sites: Sequence[Site]) -> list[Ceiling]:
    """Ranks on one device share its allowance. ``max_memory`` holds for each process apart."""
    devices: dict[tuple[str, int | None], list[int]] = {}
    for rank, site in enumerate(sites):
        devices.setdefault((site.machine, rank if site.device else None), []).append(rank)
    found = [ceiling for ranks in devices.values() for ceiling in _of_device(config, sites[ranks[0]], ranks)]
    if config.max_memory is None:
        return found
    for rank, site in enumerate(sites):
        own, whose = [] if site.device else [rank], f" on {name_sites(config, [rank])}" if site.host else ""
        # The first rank of the last stage makes the results, and so holds them for a moment too.
        samples = rank % config.world_size == config.world_size - config.tensor_parallel_size
        resident = site.resident + (0 if samples else PYTHON_BYTES)
        found.append(_of_process(config.max_memory, resident, own, samples, whose))
    if sites[0].host:
        found.append(_of_process(config.max_memory, host.resident_bytes(), [], True, " in the caller's process"))
    return found


def _of_device(config: EngineConfig, site: Site, ranks: list[int]) -> list[Ceiling]:
    memory = site.device or site.memory
    with_caller = site.device is None and site.machine == host.machine()
    workers = len(ranks) if site.device is None and site.host else 0
    processes = workers * (_USUAL_PROCESS + PYTHON_BYTES) + (_USUAL_PROCESS if with_caller else 0)
    whose = f" for {name_sites(config, ranks)} on {site.host}" if site.host else ""

    def higher_share(needed: int) -> str | None:
        share = math.ceil(1000 * (needed + processes) / memory.total) / 1000
        return f"gpu_memory_utilization={share:g}" if share <= 1 else None

    share = config.gpu_memory_utilization
    name = f"gpu_memory_utilization={share:g} of {memory.name} ({format_size(memory.total)})"
    load = f"the present load on {memory.name}"
    return [
        Ceiling(name, int(share * memory.total), processes, higher_share, ranks, with_caller, whose, fillable=1),
        Ceiling(load, memory.free, workers * PYTHON_BYTES, lambda needed: None, ranks, with_caller, whose),
    ]


def _of_process(limit: int, resident: int, ranks: list[int], on_host: bool, whose: str) -> Ceiling:
    resident = round_up(resident, _GRAIN)

    def higher_limit(needed: int) -> str:
        return f'max_memory="{round_up(needed + resident + 2 * _GRAIN, _GRAIN) // MIB}MiB"'

    return Ceiling("max_memory", limit, resident, higher_limit, ranks, on_host, whose)
