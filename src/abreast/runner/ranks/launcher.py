"""Where workers come from. This file has those of one host; ``nodes`` and ``ray_cluster`` have those of several."""

import contextlib
import hmac
import os
import queue
import signal
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from subprocess import PIPE, STDOUT
from typing import Any

from abreast.core.errors import BackendError, ConfigError, one_line
from abreast.distributed import network
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.runner.ranks.channel import Channel, Listener, WorkerSpec
from abreast.runner.ranks.shares import node_ranks
from abreast.runner.ranks.workers import RAISE_TIMEOUT, RankLost, RankTimeout, Worker
from abreast.runner.select import choose_backend, choose_device
from abreast.system.children import how_it_ended, python_command, reserve_standard_streams
from abreast.system.gpus import count_gpus
from abreast.system.supervisor import Child, Supervisor

WORKER = "abreast.runner.ranks.worker"
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""Keeps libraries from starting threads that a rank never uses."""
_EXIT_SECONDS = 10.0


class Launcher(ABC):
    """Made before the model is opened, so that what cannot work is refused before a download."""

    replica = 0
    """Whose ranks it starts."""

    def __init__(self, config: EngineConfig, device: str) -> None:
        if device not in ("cpu", "cuda"):
            raise ConfigError(
                f"Ranks take one GPU each, so device must be cpu or cuda, not {device!r}. Choose the GPUs with "
                "CUDA_VISIBLE_DEVICES."
            )
        self.config = replace(config, device=device, backend=choose_backend(config, device))
        """Every rank runs the same backend, so none may choose, or fall back, for itself."""
        self.timeout = config.distributed_timeout_seconds
        self._workers: dict[int, Worker] = {}

    @abstractmethod
    def start(self, model: Model) -> list[Worker]:
        """A new worker for each rank, in order."""

    @abstractmethod
    def exit_reason(self, rank: int, wait: float) -> str | None:
        """How that rank's process ended, if this becomes known within ``wait`` seconds."""

    def core_share(self, index: int, count: int) -> dict[str, int]:
        """For one of ``count`` ranks of this replica that have the same cores."""
        return {"local_rank": index, "local_size": count}

    def stop(self) -> None:
        """Ends the workers. A healthy one ends when its connection does, and subclasses kill the rest."""
        while self._workers:
            self._workers.popitem()[1].channel.close()

    def close(self, fault: str | None = None) -> None:
        """For good. ``fault`` is why, for other hosts to show."""
        self.stop()

    def _worker_options(self, gpu: int) -> dict[str, Any]:
        """Adapters come from the caller's process, so a worker needs none of their files."""
        plain = replace(self.config, lora_path=None, lora_modules=None, enable_lora=False)
        return vars(plain) | {"device": f"cuda:{gpu}" if self.config.device == "cuda" else "cpu"}

    def _accept_workers(self, listener: Listener, hosts: Sequence[str], token: str) -> list[Worker]:
        """Waits until a worker for each rank has connected, and has shown the token."""
        missing = list(range(len(hosts)))

        def all_joined() -> bool:
            for rank in missing:
                if how := self.exit_reason(rank, 0):
                    raise RankLost(f"Rank {rank} on {hosts[rank]} was lost while starting: {how}.")
            return not missing

        for channel, message in listener.first_messages(all_joined):
            rank, shown = message.fields.get("rank", -1), ascii(message.fields.get("token"))
            if message.kind != "register" or not hmac.compare_digest(shown, ascii(token)) or rank not in missing:
                channel.close()
                continue
            missing.remove(rank)
            channel.limit, host = None, f"{message.fields['host']} ({message.fields['address']})"
            self._workers[rank] = Worker(rank, host, channel, message)
        if missing:
            raise RankTimeout(
                f"Rank {missing[0]} on {hosts[missing[0]]} did not join within {self.timeout:g} s while starting. "
                f"Check that host, and that it can reach {network.show(listener.address)}. {RAISE_TIMEOUT}"
            )
        return [self._workers[rank] for rank in range(len(hosts))]


def describe_exit(status: int, last_line: str) -> str:
    return f"it {how_it_ended(status)}" + (f", and its last output was: {one_line(last_line)}" if last_line else "")


class LocalLauncher(Launcher):
    """Runs the ranks that fall to this host."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config, choose_device(config))
        self.ranks = node_ranks(config)
        self._environment = ENVIRONMENT | dict(os.environ)
        """As it is now, so that a restart finds the same GPUs."""
        self._running: tuple[Supervisor, threading.Thread] | None = None
        reserve_standard_streams()
        needed = len(self.ranks) * config.data_parallel_size
        if self.config.device == "cuda" and (gpus := count_gpus()) < needed:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            fix = f"Lower {' or '.join(config.parallel_sizes)}, make more GPUs visible, or use device='cpu'."
            if not gpus:
                fix = "Run `abreast doctor` to see why, or use device='cpu'."
            raise BackendError(
                f"{needed} ranks on {socket.gethostname()} need {needed} GPUs, and torch sees {gpus}"
                f"{'' if visible is None else f' (CUDA_VISIBLE_DEVICES={visible})'}. {fix}"
            )

    def core_share(self, index: int, count: int) -> dict[str, int]:
        return super().core_share(self.replica * count + index, self.config.data_parallel_size * count)

    def start(self, model: Model) -> list[Worker]:
        """Each worker is connected by a pair of sockets, so that no port is opened."""
        ours, theirs = zip(*(socket.socketpair() for _ in self.ranks), strict=True)
        self._workers = {rank: Worker(rank, socket.gethostname(), Channel(ours[rank])) for rank in self.ranks}
        with contextlib.ExitStack() as stack:
            self.spawn(str(model.checkpoint.path), [stack.enter_context(each).fileno() for each in theirs])
        return list(self._workers.values())

    def spawn(self, model: str, connections: Sequence[int] = (), **spec_fields: Any) -> None:
        """The workers inherit the ``connections``, or else connect to the listener that ``spec_fields`` names."""
        supervisor = Supervisor(share_memory=self.config.backend == "cpu")
        self._children = {rank: Child(rank) for rank in self.ranks}
        label = [f"replica={self.replica}"] if self.config.data_parallel_size > 1 else []
        outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def supervise() -> None:
            with supervisor:
                try:
                    for local_rank, rank in enumerate(self.ranks):
                        options = self._worker_options(self.replica * len(self.ranks) + local_rank) | {"model": model}
                        connection = connections[local_rank] if connections else None
                        spec = WorkerSpec(rank, options, connection, segment=supervisor.segment, **spec_fields)
                        command, child = python_command(WORKER, *label, f"rank={rank}"), self._children[rank]
                        supervisor.start(child, command, connection, stdin=PIPE, stderr=STDOUT, env=self._environment)
                        child.send(spec.encode())
                except Exception as error:
                    return outcome.put(error)
                outcome.put(None)
                while supervisor.running:
                    supervisor.poll()

        # The system kills a worker when the thread that started it ends, so that must not be the caller's thread.
        thread = threading.Thread(target=supervise, name="abreast-supervisor", daemon=True)
        thread.start()
        self._running = supervisor, thread
        if error := outcome.get():
            raise BackendError(f"The process of a rank cannot be started ({one_line(error)}).")

    def exit_reason(self, rank: int, wait: float) -> str | None:
        child = self._children[rank]
        return describe_exit(child.process.returncode, child.last_line["stdout"]) if child.ended.wait(wait) else None

    def stop(self) -> None:
        """The workers' memory is free again once this returns."""
        super().stop()
        if self._running:
            supervisor, thread = self._running
            supervisor.send_signal(signal.SIGKILL)
            if thread is not threading.current_thread():  # the garbage collector can call this on any thread
                thread.join(_EXIT_SECONDS)
            self._running = None
