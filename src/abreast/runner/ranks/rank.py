"""What a worker does for each command, in the order that they come."""

import contextlib
import dataclasses
import os
import time
from typing import Any

import psutil

from abreast.backends.base import Limits, Shard
from abreast.core.sizes import MIB
from abreast.distributed import nccl
from abreast.distributed.rendezvous import Rendezvous
from abreast.distributed.shared import SharedMemory
from abreast.distributed.transport import torch_distributed
from abreast.options.config import EngineConfig
from abreast.program.adapters import AdapterRoom
from abreast.runner.ceilings import Site
from abreast.runner.model import open_model
from abreast.runner.ranks import preflight, steps
from abreast.runner.ranks.channel import Message, WorkerSpec
from abreast.runner.ranks.cores import allot
from abreast.runner.ranks.links import Links
from abreast.runner.ranks.shares import share_of
from abreast.runner.select import select_executor

Reply = dict[str, Any]
_TRANSPORT_FACTOR = 20
"""Multiplies the time-out in a transport. The caller's process sees all ranks, so it should time out first."""


class Rank:
    def __init__(self, spec: WorkerSpec, address: str) -> None:
        self._spec, self._config = spec, EngineConfig(**spec.options)
        self._size, self._on_gpu = self._config.world_size, self._config.device != "cpu"
        self._stage = spec.rank // self._config.tensor_parallel_size
        timeout = _TRANSPORT_FACTOR * self._config.distributed_timeout_seconds
        segment = spec.segment if self._config.nnodes == 1 else None
        self._rendezvous = Rendezvous(spec.rank, self._size, timeout, segment, address)
        self._links: Links | None = None
        self._command, self._joined = "", False
        self._clocks = time.monotonic(), time.process_time()

    def handle(self, message: Message) -> tuple[Reply, list[memoryview]]:
        """Each command but ``step`` and ``adapter`` is the method of that name."""
        self._command = message.kind
        if message.kind == "step":
            step = steps.unpack(message)
            picked = self._links.run(self._executor, step) if self._links else self._executor.run(step)
            return {}, [steps.as_blob(picked.words)]
        if message.kind == "adapter":
            self._executor.load_adapter(*steps.unpack_adapter(message))
            return {}, []
        return getattr(self, f"_{message.kind}")(**message.fields), []

    def progress(self) -> Reply:
        """For the heartbeat, which another thread sends. ``done`` grows as long as the work goes on."""
        before, self._clocks = self._clocks, (time.monotonic(), time.process_time())
        place = {"stage": self._stage, "waiting": bool(self._links and self._links.waiting)}
        if self._command == "step":
            gathers = self._executor.gather_progress
            on_cpu = self._clocks[1] - before[1] > 0.02 * (self._clocks[0] - before[0])
            # A process spins while it waits for a GPU, so there CPU time is no sign of progress.
            computing = on_cpu and gathers % 2 == 0 and not self._on_gpu and not place["waiting"]
            done = gathers if self._config.tensor_parallel_size > 1 else self._executor.moved
            return {"done": done, "busy": self._size == 1 or computing} | place
        if self._command == "load":
            return {"done": self._executor.loaded_bytes}
        if self._command == "connect":
            return {"done": int(self._joined)}
        if self._command == "test_link" and self._links:
            return {"done": self._links.progress} | place
        with contextlib.suppress(AttributeError, psutil.Error):  # a download, or the reading of libraries
            counts = psutil.Process().io_counters()
            return {"done": (counts.read_chars + counts.write_chars) // MIB}
        return {"busy": True}

    def _inspect(self, local_rank: int, local_size: int) -> Reply:
        """This is rank ``local_rank`` of the ``local_size`` ranks that have the same cores."""
        config, rendezvous = self._config, self._rendezvous
        self._allotment = allot(local_rank, local_size)
        self._model = open_model(dataclasses.replace(config, skip_tokenizer_init=True))
        if self._size > 1 and rendezvous.segment is None:
            if self._on_gpu:
                nccl.prepare_environment(rendezvous.address, local_size)
            torch_distributed()  # imported now, since the deadline for connecting is shorter
            if rendezvous.rank == 0:
                rendezvous.host_store((rendezvous.address, 0), rendezvous.timeout)
        facts = preflight.model_facts(self._model, config) | preflight.host_facts(config)
        store = [rendezvous.address, rendezvous.store.port] if rendezvous.store else None
        return {"facts": facts, "store": store, "stamp": self._model.source.stamp()}

    def _connect(self, store: list[Any] | None) -> Reply:
        rendezvous = self._rendezvous
        if store and rendezvous.rank > 0:
            rendezvous.join_store((store[0], store[1]), rendezvous.timeout)
        self._joined = True
        if self._on_gpu:
            import torch

            torch.cuda.set_device(self._config.device)
        self._links = Links(self._config, rendezvous, self._spec.segment)
        return self._links.describe()

    def _test_link(self) -> Reply:
        assert self._links
        return self._links.test()

    def _prepare(self, sampleable: int, dry_run: bool, adapters: list[Any] | None) -> Reply:
        config, own = self._config, self._allotment
        threads = config.num_threads or min(own.threads, self._spec.most_threads or own.threads)
        room, transport = AdapterRoom(*adapters) if adapters else None, self._links.stage if self._links else None
        program = share_of(config, self._spec.rank, self._model.program, self._model.source, room)
        if isinstance(transport, SharedMemory):
            transport.crowded = own.crowded or threads > max(own.threads, len(own.cpus))
        own_part = Shard(program, self._model.source, sampleable, transport, dry_run)
        executor = self._executor = select_executor(dataclasses.replace(config, num_threads=threads), own_part)
        # Pinned after compiling, which may use every core, and before loading, so that memory comes from its NUMA node.
        if own.cpus and not self._on_gpu:
            for thread in psutil.Process().threads():  # those that start later inherit it
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread.id, own.cpus)
        facts = {"arithmetic": executor.info.arithmetic}
        if config.pipeline_parallel_size > 1 and (dtype := getattr(executor, "dtype", None)):
            # Stages have kernels for their own ops, and may be on different types of GPU.
            facts = {f"arithmetic of stage {self._stage}": executor.info.arithmetic, "dtype": dtype}
        return {"facts": facts, "site": dataclasses.asdict(Site.of(executor)), "info": executor.info}

    def _scratch(self, **limits: Any) -> Reply:
        return {"bytes": self._executor.footprint.scratch(Limits(**limits))}

    def _load(self, **limits: Any) -> Reply:
        self._executor.load(Limits(**limits))
        return {"mapped": self._executor.weights_mapped}

    def _ping(self) -> Reply:
        return {}
