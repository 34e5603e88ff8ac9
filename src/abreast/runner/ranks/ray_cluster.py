"""Ranks on a Ray cluster. Ray finds them a place and starts them; after that it carries nothing."""

import contextlib
import io
import math
import os
import secrets
import subprocess
import sys
import tempfile
import zipfile
from typing import Any

from abreast.core.errors import RankError, one_line
from abreast.core.notices import notice
from abreast.distributed import network
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.runner.ranks.channel import Listener, WorkerSpec
from abreast.runner.ranks.launcher import ENVIRONMENT, WORKER, Launcher, describe_exit
from abreast.runner.ranks.ray_session import ray_session
from abreast.runner.ranks.workers import RankTimeout, Worker
from abreast.runner.select import choose_device
from abreast.system.children import BOOTSTRAP, PACKAGE, package_sources
from abreast.system.polling import attempts

_PASSED_ON = ("NCCL_", "GLOO_", "NUMBA_CPU_", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "ABREAST_CACHE_DIR")
"""Variables that a rank takes from the caller, unless its own host sets them."""
_GRACE = 2.0


def _make_task() -> Any:
    """What Ray runs for a rank: it unpacks the caller's own copy of the package, and starts a worker from it.

    A local function is sent by value. It may use only the standard library and plain constants, so that Ray's process
    never imports Abreast, and it does not matter whether a host has another copy, or none.
    """

    def abreast_rank(package: bytes, rank: int, spec: bytes, variables: dict[str, str]) -> tuple[int, str]:
        with tempfile.TemporaryDirectory(prefix="abreast-rank-") as folder, tempfile.TemporaryFile() as output:
            zipfile.ZipFile(io.BytesIO(package)).extractall(folder)
            command = [sys.executable, "-c", BOOTSTRAP, f"{folder}/abreast", "null", WORKER, f"rank={rank}"]
            done = subprocess.run(command, input=spec, stdout=output, stderr=output, env=variables | dict(os.environ))
            output.seek(0)
            text = output.read().decode(errors="replace")
        print(text, end="", file=sys.stderr)
        return done.returncode, text[-2000:].strip().rpartition("\n")[2]

    return abreast_rank


class RayLauncher(Launcher):
    def __init__(self, config: EngineConfig) -> None:
        self._size, self._package = config.world_size, io.BytesIO()
        with zipfile.ZipFile(self._package, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in package_sources():
                archive.writestr(f"abreast/{path.relative_to(PACKAGE).as_posix()}", path.read_bytes())
        self._variables = ENVIRONMENT | {name: os.environ[name] for name in os.environ if name.startswith(_PASSED_ON)}
        self._listener: Listener | None = None
        self._group: Any = None
        self._bundle: dict[str, float] = {}
        self._tasks: list[Any] = []
        with contextlib.ExitStack() as stack:
            self._ray = stack.enter_context(ray_session(config.distributed_timeout_seconds))
            # The caller's own host may have no GPU.
            super().__init__(config, choose_device(config, lambda: "GPU" in self._ray.cluster_resources()))
            if config.data_parallel_size > 1 and self.config.device == "cpu":  # before any replica has taken its share
                self._bundle = {"CPU": self._cpus_per_rank()}
            self._session = stack.pop_all()

    def start(self, model: Model) -> list[Worker]:
        found = self._place()
        bundles = sorted(range(self._size), key=lambda bundle: found.index(found[bundle]))  # a stage keeps to a host
        hosts = [found[bundle] for bundle in bundles]
        remote = [host for host in hosts if network.interface_of(host) is None]
        self._listener = Listener((network.address_towards(remote[0]) if remote else network.LOOPBACK, 0), self.timeout)
        token = secrets.token_hex(16)
        options = self._worker_options(0)  # Ray shows each rank its own GPU alone
        if model.checkpoint.revision is None:
            options["model"] = str(model.checkpoint.path)
        else:
            options |= {"model": model.name, "revision": model.checkpoint.revision}
        threads = max(1, int(self._bundle["CPU"])) if "CPU" in self._bundle else None
        needs = {"num_cpus": self._bundle.get("CPU", 0), "num_gpus": self._bundle.get("GPU", 0)}
        task = self._ray.remote(_make_task())
        for rank in range(self._size):
            spec = WorkerSpec(rank, options, listener=self._listener.address, token=token, most_threads=threads)
            strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, bundles[rank])
            placed = task.options(scheduling_strategy=strategy, max_retries=0, **needs)
            self._tasks.append(placed.remote(self._package.getvalue(), rank, spec.encode(), self._variables))
        return self._accept_workers(self._listener, hosts, token)

    def _place(self) -> list[str]:
        """Reserves a bundle for each rank, and returns their hosts. Nodes are never asked for by name or address."""
        ray, on_gpus = self._ray, self.config.device == "cuda"
        self._bundle = self._bundle or ({"GPU": 1.0} if on_gpus else {"CPU": self._cpus_per_rank()})
        # Ranks on GPUs talk fastest within a host. On CPUs, the point of several hosts is their memory and bandwidth.
        packed = on_gpus or self.config.data_parallel_size > 1  # replicas use the other hosts
        self._group = ray.util.placement_group([self._bundle] * self._size, "PACK" if packed else "SPREAD")
        told = False
        for waited in attempts(self.timeout, 0.02):
            if (table := ray.util.placement_group_table(self._group))["state"] == "CREATED":
                addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
                return [addresses[table["bundles_to_node_id"][rank]] for rank in range(self._size)]
            if waited > _GRACE and not told:
                told = True
                notice(f"waiting up to {self.timeout:g} s for Ray to place {self._shortage()}.")
        raise RankTimeout(
            f"Ray found no place within {self.timeout:g} s for {self._shortage()}. Add or restore nodes, end the jobs "
            "that hold them, or lower tensor_parallel_size, pipeline_parallel_size or data_parallel_size. An LLM on "
            "CPUs takes all that are free, unless num_threads limits it."
        )

    def _shortage(self) -> str:
        ((kind, amount),) = self._bundle.items()
        nodes = "; ".join(f"{host} has {free:g} free of {total:g}" for host, free, total in self._resources(kind))
        return f"{self._size} ranks of {amount:g} {kind} each: {nodes}"

    def _resources(self, kind: str) -> list[tuple[str, float, float]]:
        """Each living node's address, and how much of a resource it has free and in all."""
        free = self._ray._private.state.available_resources_per_node()
        return [
            (node["NodeManagerAddress"], free.get(node["NodeID"], {}).get(kind, 0), node["Resources"].get(kind, 0))
            for node in self._ray.nodes()
            if node["Alive"]
        ]

    def _cpus_per_rank(self) -> float:
        """The largest equal share of the free CPUs, up to num_threads. It is a fraction if there are more ranks."""
        nodes = self._resources("CPU")
        counts = [free for _, free, _ in nodes] if any(free for _, free, _ in nodes) else [each[2] for each in nodes]
        size = self._size * self.config.data_parallel_size
        shares = sorted((count / ranks for count in counts for ranks in range(1, size + 1)), reverse=True)
        share = min(shares[size - 1], self.config.num_threads or sys.maxsize)
        if share == 0:
            raise RankError("No node of the Ray cluster offers a CPU. Start one with `ray start --num-cpus`.")
        return float(math.floor(share)) if share >= 1 else max(0.001, math.floor(1000 * share) / 1000)

    def exit_reason(self, rank: int, wait: float) -> str | None:
        if not self._ray.wait([self._tasks[rank]], timeout=wait)[0]:
            return None
        try:
            return describe_exit(*self._ray.get(self._tasks[rank]))
        except self._ray.exceptions.RayError as error:
            return f"Ray reports {type(error).__name__} ({one_line(error, 200)})"

    def stop(self) -> None:
        super().stop()
        if self._listener:
            self._listener.close()
        tasks, group, self._tasks, self._group = self._tasks, self._group, [], None
        if group is None or not self._ray.is_initialized():  # any call would start a new Ray
            return
        with contextlib.suppress(self._ray.exceptions.RayError):
            # Healthy workers are ending now, and Ray can abort this process if a task is cancelled just as it ends.
            tasks = tasks and self._ray.wait(tasks, num_returns=len(tasks), timeout=_GRACE)[1]
            # A task that is interrupted ends its worker and tidies up. Removing the group then kills what is left.
            for task in tasks:
                self._ray.cancel(task)
            if tasks:
                self._ray.wait(tasks, num_returns=len(tasks), timeout=_GRACE)
            self._ray.util.remove_placement_group(group)

    def close(self, fault: str | None = None) -> None:
        with self._session:
            self.stop()
