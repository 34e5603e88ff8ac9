"""A group of ranks for each replica. All are started together, compared, and loaded under one memory plan."""

import contextlib
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from abreast.backends.base import Executor, Limits
from abreast.core.errors import AbreastError, ConfigError, MemoryPlanError
from abreast.core.notices import each_once
from abreast.core.step import Picked, Step
from abreast.options.config import EngineConfig
from abreast.runner.ceilings import Site
from abreast.runner.model import Model
from abreast.runner.ranks import preflight
from abreast.runner.ranks.group import RankGroup
from abreast.runner.ranks.launcher import Launcher, LocalLauncher
from abreast.runner.ranks.ray_cluster import RayLauncher
from abreast.runner.ranks.ray_session import ray_session
from abreast.weights.adapter import Layers

T = TypeVar("T")
_EXIT_SECONDS = 10.0


class ReplicaGroups(Executor):
    """As an executor it does everything on every replica. The engine gives each of the ``groups`` its own steps."""

    def __init__(self, config: EngineConfig) -> None:
        """Made before the model is opened, as a launcher is."""
        if sys.platform == "win32":
            raise ConfigError("Replicas need Linux or macOS. Use WSL, or leave out data_parallel_size.")
        self.groups: list[RankGroup] = []
        self._launchers: list[Launcher] = []
        self._threads: list[threading.Thread] = []
        self._owner, on_ray = os.getpid(), config.distributed_executor_backend == "ray"
        with contextlib.ExitStack() as stack:
            if on_ray:  # it must outlast the threads, since a call on a Ray that has ended starts a new one
                stack.enter_context(ray_session(config.distributed_timeout_seconds))
            for replica in range(config.data_parallel_size):
                self._launchers.append(launcher := (RayLauncher if on_ray else LocalLauncher)(config))
                launcher.replica = replica
                stack.callback(launcher.close)
            self._config, self._cleanup = config, stack.pop_all()

    @property
    def fault(self) -> str | None:  # type: ignore[override]  # it follows from the groups' faults
        if os.getpid() != self._owner:
            return "The replicas belong to the process that made this LLM. In a forked child, make a new LLM."
        if all(group.fault for group in self.groups):
            return f"All {len(self.groups)} replicas were given up. Replica 0: {self.groups[0].fault}"
        return None

    def stalled_for(self, began: float) -> float:
        """Each group has deadlines of its own."""
        return 0.0

    def start(self, model: Model, dry_run: bool) -> None:
        """Up to where the memory plan can be made. Replicas must be alike, since a request may move between them."""
        self.groups = [RankGroup(self._config, model, launcher) for launcher in self._launchers]
        self._each(lambda group: group.start(dry_run))
        facts = {f"Replica {index}": group.facts for index, group in enumerate(self.groups)}
        preflight.compare(self.groups[0].facts, "replica 0", facts, "starting")
        info = self.groups[0].info
        self.info = info._replace(summary=f"{len(self.groups)} replicas, each {info.summary}")
        mapped = self._launchers[0].config.backend == "cpu" and model.source.stamp() is not None
        self.sites: list[Site] = []
        first: dict[tuple[str, int], int] = {}
        for group in self.groups:
            for rank, site in enumerate(group.sites):
                earlier = first.setdefault((site.machine, rank), len(self.sites))
                self.sites.append(replace(site, maps=earlier) if mapped and earlier < len(self.sites) else site)

    def scratch_bytes(self, limits: Limits) -> list[int]:
        return [size for group in self.groups for size in group.scratch_bytes(limits)]

    def load(self, limits: Limits) -> None:
        """If the plan counts on shared weights, one replica goes first, to pack them and to show that they are kept."""
        shared = limits.resident == 1 and any(site.maps is not None for site in self.sites)

        def load(group: RankGroup) -> None:
            group.load(limits)
            if shared and not group.weights_mapped:
                raise MemoryPlanError(
                    "Replicas on one host share their packed weights as a file, and that could not be kept on disk. "
                    "Set ABREAST_CACHE_DIR to a writable folder with room, or run `abreast cache clear`."
                )

        for groups in (self.groups[:1], self.groups[1:]) if shared else (self.groups,):
            self._each(load, groups)

    def load_adapter(self, slot: int, layers: Layers) -> None:
        self._each(lambda group: group.load_adapter(slot, layers))

    def run(self, step: Step) -> Picked:
        return self._each(lambda group: group.run(step))[0]

    def in_thread(self, work: Callable[[], None]) -> None:
        """For work on a group. It must end once that is closed."""
        self._threads.append(threading.Thread(target=work, name="abreast-replica", daemon=True))
        self._threads[-1].start()

    def _each(self, work: Callable[[RankGroup], T], groups: Sequence[RankGroup] = ()) -> list[T]:
        """On these groups or on all, at the same time. The first error is raised at once."""
        groups, results = groups or self.groups, {}
        ends: queue.SimpleQueue[tuple[RankGroup, Exception | None]] = queue.SimpleQueue()

        def run(group: RankGroup) -> None:
            try:
                results[group] = work(group)
            except Exception as error:
                return ends.put((group, error))
            ends.put((group, None))

        with each_once():
            for group in groups:
                self.in_thread(functools.partial(run, group))
            for group, error in (ends.get() for _ in groups):
                if isinstance(error, AbreastError):
                    raise error.within(f"Replica {self.groups.index(group)}")
                if error:
                    raise error
        return [results[group] for group in groups]

    def close(self, fault: str | None = None) -> None:
        if os.getpid() != self._owner:
            return
        with self._cleanup:  # closes the launchers once more, for workers that a thread has started meanwhile
            for group in self.groups:
                group.close(fault)
            for thread in self._threads:
                if thread is not threading.current_thread():  # the garbage collector can call this on any thread
                    thread.join(_EXIT_SECONDS)
