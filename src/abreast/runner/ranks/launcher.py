"""Where workers come from. This file has those of one host; ``nodes`` and ``ray_cluster`` have those of several."""

import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from abreast.core.errors import BackendError, ConfigError
from abreast.distributed.segment import new_segment
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.runner.ranks.brief import Brief
from abreast.runner.ranks.channel import Channel
from abreast.runner.ranks.crew import Member
from abreast.runner.ranks.process import WorkerProcess
from abreast.runner.select import choose_backend, choose_device
from abreast.system.children import reserve_standard_streams
from abreast.system.gpus import count_gpus


class Launcher(ABC):
    """Made before the model is opened, so that what cannot work is refused before a download."""

    @abstractmethod
    def start(self, model: Model) -> list[Member]:
        """A new worker for each rank, in order."""

    @abstractmethod
    def stop(self) -> None:
        """Ends the workers, in whatever state they are."""

    def close(self, fault: str | None = None) -> None:
        """For good. ``fault`` is why, for other hosts to show."""
        self.stop()


def settle(config: EngineConfig, device: str) -> EngineConfig:
    """Every rank runs the same backend, so none may choose, or fall back, for itself."""
    if device not in ("cpu", "cuda"):
        raise ConfigError(
            f"Ranks take one GPU each, so device must be cpu or cuda, not {device!r}. Choose the GPUs with "
            "CUDA_VISIBLE_DEVICES."
        )
    return replace(config, device=device, backend=choose_backend(config, device))


def worker_options(config: EngineConfig, gpu: int) -> dict[str, Any]:
    return vars(config) | {"device": f"cuda:{gpu}" if config.device == "cuda" else config.device}


class HostWorkers:
    """The workers of this host."""

    def __init__(self, config: EngineConfig, ranks: Sequence[int]) -> None:
        self.config, self.ranks = settle(config, choose_device(config)), ranks
        self.processes: dict[int, WorkerProcess] = {}
        self._channels: list[Channel] = []
        self._environment = dict(os.environ)
        """As it is now, so that a restart finds the same GPUs."""
        reserve_standard_streams()
        if self.config.device == "cuda" and (gpus := count_gpus()) < len(ranks):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            raise BackendError(
                f"{len(ranks)} ranks on {socket.gethostname()} need {len(ranks)} GPUs, and torch sees {gpus}"
                f"{'' if visible is None else f' (CUDA_VISIBLE_DEVICES={visible})'}. Lower tensor_parallel_size, "
                "make more GPUs visible, or use device='cpu'."
            )

    def spawn(self, rank: int, model: str, **how: Any) -> WorkerProcess:
        options = worker_options(self.config, self.ranks.index(rank)) | {"model": model}
        self.processes[rank] = WorkerProcess(Brief(rank, options, **how), self._environment)
        return self.processes[rank]

    def members(self, model: Model, address: str | None = None, segment: int | None = None) -> list[Member]:
        """Each on a pair of sockets, so that no port is opened."""
        members, host = [], socket.gethostname() + (f" ({address})" if address else "")
        for rank in self.ranks:
            ours, theirs = socket.socketpair()
            self._channels.append(Channel(ours))
            with theirs:
                process = self.spawn(
                    rank, str(model.folder), connection=theirs.fileno(), address=address, segment=segment
                )
            members.append(Member(rank, host, self._channels[-1], process.farewell))
        return members

    def stop(self) -> None:
        for process in self.processes.values():
            process.kill()
        while self._channels:
            self._channels.pop().close()
        while self.processes:
            self.processes.popitem()[1].reap()


class LocalLauncher(Launcher):
    def __init__(self, config: EngineConfig) -> None:
        self._workers = HostWorkers(config, range(config.tensor_parallel_size))

    def start(self, model: Model) -> list[Member]:
        if self._workers.config.backend != "cpu":
            return self._workers.members(model)
        segment = new_segment()
        try:
            return self._workers.members(model, segment=segment)
        finally:
            os.close(segment)

    def stop(self) -> None:
        self._workers.stop()
