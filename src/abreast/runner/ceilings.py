"""The limits on memory, each with the setting that lifts it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from abreast.core import host
from abreast.core.config import EngineConfig
from abreast.core.sizes import MIB, format_size, round_up

_USUAL_PROCESS = 128 * MIB
"""Python and its libraries. A share of the device counts this fixed figure, so that the plan is the same each time."""
_GRAIN = 8 * MIB
"""The process's own size is counted in these, since it differs a little from run to run."""


@dataclass(frozen=True)
class Ceiling:
    name: str
    limit: int
    taken: int
    """By the process itself, before the engine allocates."""
    fix: Callable[[int], str | None]
    """From the bytes that the engine needs to the setting that grants them, if there is one."""
    on_device: bool = True
    on_host: bool = True


def ceilings(config: EngineConfig, device: host.Memory | None) -> list[Ceiling]:
    """``device`` is None where the weights and cache are in the process's own memory."""
    memory, shared = device or host.memory(), device is None
    process = _USUAL_PROCESS if shared else 0

    def higher_share(needed: int) -> str | None:
        share = math.ceil(1000 * (needed + process) / memory.total) / 1000
        return f"gpu_memory_utilization={share:g}" if share <= 1 else None

    share_name = (
        f"gpu_memory_utilization={config.gpu_memory_utilization:g} of {memory.name} ({format_size(memory.total)})"
    )
    found = [
        Ceiling(share_name, int(config.gpu_memory_utilization * memory.total), process, higher_share, on_host=shared),
        Ceiling(f"the present load on {memory.name}", memory.free, 0, lambda needed: None, on_host=shared),
    ]
    if config.max_memory is not None:
        resident = round_up(host.resident_bytes(), _GRAIN)

        def higher_limit(needed: int) -> str:
            return f'max_memory="{round_up(needed + resident + 2 * _GRAIN, _GRAIN) // MIB}MiB"'

        found.append(Ceiling("max_memory", config.max_memory, resident, higher_limit, on_device=shared))
    return found
