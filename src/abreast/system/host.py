"""The cores and memory that this process may really use, inside a container too."""

import math
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_BOOT = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Memory:
    total: int
    free: int
    name: str


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit, in version 1 and version 2."""
    for line in _words(_MEMBERSHIP):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        root = _CGROUPS / controller if controllers else _CGROUPS
        own = Path(path.lstrip("/"))
        yield from (root / part for part in (own, *own.parents))


def cores() -> list[list[int]]:
    """The logical CPUs that affinity allows, grouped by physical core."""
    if not hasattr(os, "sched_getaffinity"):
        return [[cpu] for cpu in range(psutil.cpu_count(logical=False) or os.cpu_count() or 1)]
    groups: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _words(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or [str(cpu)]
        groups.setdefault(siblings[0], []).append(cpu)
    return list(groups.values())


def numa_node(cpu: int) -> int:
    return next((int(link.name[4:]) for link in (_CPUS / f"cpu{cpu}").glob("node[0-9]*")), 0)


def machine() -> str:
    """The same for all processes that can share memory. Host names alone are often not unique."""
    return " ".join([socket.gethostname(), *_words(_BOOT)])


def default_threads() -> int:
    """One thread to a physical core, within the cgroup's quota. One thread too many gets all of them throttled."""
    count = len(cores())
    for folder in _cgroup_folders("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            count = min(count, max(1, math.floor(int(quota[0]) / int(quota[1]) + 0.5)))
    return count


def memory() -> Memory:
    machine = psutil.virtual_memory()
    total, free = machine.total, machine.available
    for folder in _cgroup_folders("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit() and int(limit[0]) < machine.total:
            usage = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes") or ["0"]
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # The kernel drops cached files before it kills anything.
            files = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
            total = min(total, int(limit[0]))
            free = min(free, max(0, int(limit[0]) - max(0, int(usage[0]) - files)))
    return Memory(total, free, "RAM" if total == machine.total else "the container's memory")


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
