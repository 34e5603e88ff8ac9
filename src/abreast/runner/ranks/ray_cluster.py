"""Ranks on a Ray cluster. Ray finds them a place and starts them; after that it carries nothing."""

import contextlib
import json
import math
import os
import secrets
import sys
import time
from pathlib import Path
from typing import Any

from abreast.core.errors import RankError, one_line
from abreast.core.notices import notice
from abreast.distributed import network
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.runner.ranks import process
from abreast.runner.ranks.brief import Brief
from abreast.runner.ranks.crew import Member, RankLate
from abreast.runner.ranks.door import Door
from abreast.runner.ranks.launcher import Launcher, settle, worker_options
from abreast.runner.ranks.ray_session import ray_session
from abreast.runner.ranks.ray_task import make_task, packed_package
from abreast.runner.select import choose_device
from abreast.system.children import BOOTSTRAP

_PASSED_ON = ("NCCL_", "GLOO_", "NUMBA_CPU_", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "ABREAST_CACHE_DIR")
"""Variables that a rank takes from the caller, unless its own host sets them."""
_GRACE = 2.0


class RayLauncher(Launcher):
    def __init__(self, config: EngineConfig) -> None:
        self._timeout, self._size = config.distributed_timeout_seconds, config.tensor_parallel_size
        self._package = packed_package()
        passed = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        self._variables = json.dumps(process.ENVIRONMENT | passed)
        self._door: Door | None = None
        self._group: Any = None
        self._bundle: dict[str, float] = {}
        self._tasks: list[Any] = []
        with contextlib.ExitStack() as stack:
            self._ray = stack.enter_context(ray_session(self._timeout))
            # The caller's own host may have no GPU.
            self._config = settle(config, choose_device(config, lambda: "GPU" in self._ray.cluster_resources()))
            self._session = stack.pop_all()

    def start(self, model: Model) -> list[Member]:
        hosts = self._place()
        abroad = [host for host in hosts if network.interface_of(host) is None]
        self._door = Door((network.address_towards(abroad[0]) if abroad else network.LOOPBACK, 0), self._timeout)
        token = secrets.token_hex(16)
        options = worker_options(self._config, 0)  # Ray shows each rank its own GPU alone
        if Path(self._config.model).expanduser().is_dir():
            options["model"] = str(model.folder)
        else:
            options["revision"] = model.folder.name
        threads = max(1, int(self._bundle["CPU"])) if "CPU" in self._bundle else None
        needs = {"num_cpus": self._bundle.get("CPU", 0), "num_gpus": self._bundle.get("GPU", 0)}
        task = self._ray.remote(make_task())
        for rank in range(self._size):
            brief = Brief(rank, options, door=self._door.address, token=token, most_threads=threads).encode()
            strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, rank)
            placed = task.options(scheduling_strategy=strategy, max_retries=0, **needs)
            arguments = [process.WORKER, f"rank={rank}"]
            self._tasks.append(placed.remote(self._package, BOOTSTRAP, arguments, brief, self._variables))
        return self._door.admit(dict(enumerate(hosts)), token, self._farewell)

    def _place(self) -> list[str]:
        """Reserves a bundle for each rank, and returns their hosts. Nodes are never asked for by name or address."""
        ray, on_gpus = self._ray, self._config.device == "cuda"
        self._bundle = self._bundle or ({"GPU": 1.0} if on_gpus else {"CPU": self._cpus_a_rank()})
        # Ranks on GPUs talk fastest within a host. On CPUs, the point of several hosts is their memory and bandwidth.
        self._group = ray.util.placement_group([self._bundle] * self._size, "PACK" if on_gpus else "SPREAD")
        began, told = time.monotonic(), False
        while (table := ray.util.placement_group_table(self._group))["state"] != "CREATED":
            waited = time.monotonic() - began
            if waited > self._timeout:
                raise RankLate(
                    f"Ray found no place within {self._timeout:g} s for {self._shortage()}. Add or restore nodes, end "
                    "the jobs that hold them, or lower tensor_parallel_size. An LLM on CPUs takes all that are free, "
                    "unless num_threads limits it."
                )
            if waited > _GRACE and not told:
                told = True
                notice(f"waiting up to {self._timeout:g} s for Ray to place {self._shortage()}.")
            time.sleep(0.02)
        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        return [addresses[table["bundles_to_node_id"][rank]] for rank in range(self._size)]

    def _shortage(self) -> str:
        ((kind, amount),) = self._bundle.items()
        nodes = "; ".join(f"{host} has {free:g} free of {total:g}" for host, free, total in self._stock(kind))
        return f"{self._size} ranks of {amount:g} {kind} each: {nodes}"

    def _stock(self, kind: str) -> list[tuple[str, float, float]]:
        """Each living node's address, and how much of a resource it has free and in all."""
        free = self._ray._private.state.available_resources_per_node()
        return [
            (node["NodeManagerAddress"], free.get(node["NodeID"], {}).get(kind, 0), node["Resources"].get(kind, 0))
            for node in self._ray.nodes()
            if node["Alive"]
        ]

    def _cpus_a_rank(self) -> float:
        """The largest equal share of the free CPUs, up to num_threads. It is a fraction if there are more ranks."""
        stock = self._stock("CPU")
        counts = [free for _, free, _ in stock] if any(free for _, free, _ in stock) else [each[2] for each in stock]
        shares = sorted((count / ranks for count in counts for ranks in range(1, self._size + 1)), reverse=True)
        share = min(shares[self._size - 1], self._config.num_threads or sys.maxsize)
        if share == 0:
            raise RankError("No node of the Ray cluster offers a CPU. Start one with `ray start --num-cpus`.")
        return float(math.floor(share)) if share >= 1 else max(0.001, math.floor(1000 * share) / 1000)

    def _farewell(self, rank: int, wait: float) -> str | None:
        if not self._ray.wait([self._tasks[rank]], timeout=wait)[0]:
            return None
        try:
            return process.last_words(*self._ray.get(self._tasks[rank]))
        except self._ray.exceptions.RayError as error:
            return f"Ray reports {type(error).__name__} ({one_line(error, 200)})"

    def stop(self) -> None:
        if self._door:
            self._door.close()
        tasks, group, self._door, self._tasks, self._group = self._tasks, self._group, None, [], None
        if group is None or not self._ray.is_initialized():  # any call would start a new Ray
            return
        with contextlib.suppress(self._ray.exceptions.RayError):
            # A task that is interrupted ends its worker and tidies up. Removing the group then kills what is left.
            for task in tasks:
                self._ray.cancel(task)
            if tasks:
                self._ray.wait(tasks, num_returns=len(tasks), timeout=_GRACE)
            self._ray.util.remove_placement_group(group)

    def close(self, fault: str | None = None) -> None:
        with self._session:
            self.stop()
