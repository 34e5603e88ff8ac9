"""Where workers come from. This file has those of one host; ``nodes`` and ``ray_cluster`` have those of several."""

import contextlib
import os
import queue
import signal
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from subprocess import PIPE, STDOUT
from typing import Any

from abreast.core.errors import BackendError, ConfigError, one_line
from abreast.core.notices import logger
from abreast.core.sizes import split
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.runner.ranks.channel import Channel, WorkerSpec
from abreast.runner.ranks.workers import Worker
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

    def __init__(self, config: EngineConfig, device: str) -> None:
        if device not in ("cpu", "cuda"):
            raise ConfigError(
                f"Ranks take one GPU each, so device must be cpu or cuda, not {device!r}. Choose the GPUs with "
                "CUDA_VISIBLE_DEVICES."
            )
        self.config = replace(config, device=device, backend=choose_backend(config, device))
        """Every rank runs the same backend, so none may choose, or fall back, for itself."""
        self.timeout = config.distributed_timeout_seconds

    @abstractmethod
    def start(self, model: Model) -> list[Worker]:
        """A new worker for each rank, in order."""

    @abstractmethod
    def exit_reason(self, rank: int, wait: float) -> str | None:
        """How that rank's process ended, if this becomes known within ``wait`` seconds."""

    @abstractmethod
    def stop(self) -> None:
        """Ends the workers, in whatever state they are."""

    def close(self, fault: str | None = None) -> None:
        """For good. ``fault`` is why, for other hosts to show."""
        self.stop()

    def _worker_options(self, gpu: int) -> dict[str, Any]:
        return vars(self.config) | {"device": f"cuda:{gpu}" if self.config.device == "cuda" else "cpu"}


def describe_exit(status: int, last_line: str) -> str:
    return f"it {how_it_ended(status)}" + (f", and its last output was: {one_line(last_line)}" if last_line else "")


class _WorkerProcess(Child):
    def on_line(self, line: bytes, stream: str) -> None:
        log = logger.info if os.environ.get("NCCL_DEBUG") else logger.debug
        log("rank %d: %s", self.rank, line.decode(errors="replace").rstrip())


class LocalLauncher(Launcher):
    """Runs the ranks that fall to this host."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config, choose_device(config))
        self.ranks = split(config.tensor_parallel_size, config.nnodes)[config.node_rank]
        self._environment = ENVIRONMENT | dict(os.environ)
        """As it is now, so that a restart finds the same GPUs."""
        self._channels: list[Channel] = []
        self._running: tuple[Supervisor, threading.Thread] | None = None
        reserve_standard_streams()
        if self.config.device == "cuda" and (gpus := count_gpus()) < len(self.ranks):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            raise BackendError(
                f"{len(self.ranks)} ranks on {socket.gethostname()} need {len(self.ranks)} GPUs, and torch sees {gpus}"
                f"{'' if visible is None else f' (CUDA_VISIBLE_DEVICES={visible})'}. Lower tensor_parallel_size, "
                "make more GPUs visible, or use device='cpu'."
            )

    def start(self, model: Model, address: str | None = None) -> list[Worker]:
        """Each worker is connected by a pair of sockets, so that no port is opened."""
        ours, theirs = zip(*(socket.socketpair() for _ in self.ranks), strict=True)
        self._channels = [Channel(each) for each in ours]
        with contextlib.ExitStack() as stack:
            connections = {rank: stack.enter_context(theirs[rank]).fileno() for rank in self.ranks}
            self.spawn(str(model.folder), connections, address=address)
        host = socket.gethostname() + (f" ({address})" if address else "")
        return [Worker(rank, host, self._channels[rank]) for rank in self.ranks]

    def spawn(self, model: str, connections: Mapping[int, int], **spec_fields: Any) -> None:
        supervisor = Supervisor(share_memory=self.config.backend == "cpu" and self.config.nnodes == 1)
        self._children = {rank: _WorkerProcess(rank) for rank in self.ranks}
        outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def start(gpu: int, child: Child) -> None:
            options, connection = self._worker_options(gpu) | {"model": model}, connections.get(child.rank)
            spec = WorkerSpec(child.rank, options, connection, segment=supervisor.segment, **spec_fields).encode()
            command = python_command(WORKER, f"rank={child.rank}")
            supervisor.start(child, command, connection, stdin=PIPE, stderr=STDOUT, env=self._environment)
            assert child.process.stdin
            with contextlib.suppress(OSError), child.process.stdin as stdin:
                stdin.write(spec)

        def supervise() -> None:
            with supervisor:
                try:
                    for gpu, child in enumerate(self._children.values()):
                        start(gpu, child)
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
        while self._channels:
            self._channels.pop().close()
        if self._running:
            supervisor, thread = self._running
            supervisor.send_signal(signal.SIGKILL)
            thread.join(_EXIT_SECONDS)
            self._running = None
