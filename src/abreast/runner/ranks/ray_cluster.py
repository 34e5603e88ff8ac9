"""Ranks on a Ray cluster. Ray finds them a place and starts them; after that it carries nothing."""

import contextlib
import io
import logging
import math
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abreast.core.errors import BackendError, ConfigError, RankError, one_line
from abreast.core.notices import notice
from abreast.core.sizes import MIB
from abreast.distributed import network
from abreast.options.config import EngineConfig
from abreast.options.kinds import parse_address
from abreast.runner.model import Model
from abreast.runner.ranks.channel import Listener, WorkerSpec
from abreast.runner.ranks.launcher import ENVIRONMENT, WORKER, Launcher, describe_exit
from abreast.runner.ranks.workers import RankTimeout, Worker
from abreast.runner.select import choose_device
from abreast.system.children import BOOTSTRAP, PACKAGE, package_sources
from abreast.system.polling import attempts

_PASSED_ON = ("NCCL_", "GLOO_", "NUMBA_CPU_", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "ABREAST_CACHE_DIR")
"""Variables that a rank takes from the caller, unless its own host sets them."""
_GRACE = 2.0
_OBJECT_STORE = 80 * MIB
"""About the least that Ray takes. No tensor passes through it."""
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
"""Despite its name, the first keeps a local Ray on loopback on Linux too."""
_lock = threading.RLock()
_users = 0
"""How many engines use the session that we opened."""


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


@contextlib.contextmanager
def ray_session(timeout: float) -> Iterator[Any]:
    """Joins the user's Ray, or starts a private one, and yields the module. The user's own session is left open."""
    global _users
    try:
        import ray
    except (ImportError, OSError) as error:
        raise BackendError(
            f"distributed_executor_backend='ray' needs Ray, which cannot be imported ({one_line(error)}). Run "
            "`pip install 'abreast[cluster]'`. On one host, leave the option out: ranks need no Ray there."
        ) from None
    with _lock:
        ours = _users > 0 or not ray.is_initialized()
        if not ray.is_initialized():
            _open(ray, timeout)
        _users += 1 if ours else 0
    try:
        yield ray
    finally:
        with _lock:
            _users -= 1 if ours else 0
            if ours and _users == 0:
                ray.shutdown()


def _open(ray: Any, timeout: float) -> None:
    address = _running_cluster(timeout)
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address:
            ray.init(address=address, **quiet)
        else:
            notice("starting a local Ray. To use a cluster, run `ray start` or set RAY_ADDRESS.")
            _init_on_loopback(ray, **quiet)
    except Exception as error:  # Ray raises many kinds
        ray.shutdown()
        fix = "Run this on a node of the cluster, with the same Ray and Python as it has, and check `ray status`."
        raise BackendError(
            f"Ray could not {f'be joined at {address}' if address else 'be started'} ({one_line(error, 500)}). "
            + (fix if address else "On one host, leave out distributed_executor_backend: ranks need no Ray there.")
        ) from None


def _init_on_loopback(ray: Any, **options: Any) -> None:
    """Ray's own processes read the variables. This process has already read one into a constant, so that is set too.

    Ray's API server is not started. Without a dashboard it only gathers usage statistics, for which it asks the cloud's
    metadata address where it is, even when they are off.
    """
    from unittest import mock

    before = {name: os.environ[name] for name in _PRIVATE if name in os.environ}
    os.environ.update(_PRIVATE)
    try:
        with (
            mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False, create=True),
            mock.patch.object(ray._private.node.Node, "start_api_server"),
        ):
            ray.init(address="local", include_dashboard=False, object_store_memory=_OBJECT_STORE, **options)
    finally:
        for name in _PRIVATE:
            del os.environ[name]
        os.environ.update(before)


def _running_cluster(timeout: float) -> str | None:
    """Its address, after a test connection: Ray itself would try a dead address for many minutes."""
    given = os.environ.get("RAY_ADDRESS") or None
    if given == "local":
        return None
    if given and "://" in given:
        raise ConfigError(
            f"RAY_ADDRESS={given} is for Ray's client or job API, but ranks must reach this process directly. Run it "
            "on a node of the cluster (`ray job submit` does), with RAY_ADDRESS=auto or the head's host:port."
        )
    address = given
    if given in (None, "auto"):
        marker = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp") / "ray/ray_current_cluster"
        try:
            address = marker.read_text().strip()
        except OSError:
            return given
    try:
        network.connect(parse_address(address or ""), min(timeout, 10) if given else 1).close()
    except (OSError, ValueError) as error:
        if not given:  # `ray start` was run here once, and that cluster has ended
            return None
        raise BackendError(
            f"No Ray cluster answers at {address} ({one_line(error)}). Set RAY_ADDRESS to the host:port that "
            "`ray start --head` printed, or unset it to use a local Ray."
        ) from None
    return address
