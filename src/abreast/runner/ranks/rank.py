"""What a worker does for each command, in the order that they come."""

import contextlib
import dataclasses
import time
from typing import Any

import psutil

from abreast.backends.base import Limits
from abreast.core.sizes import MIB
from abreast.distributed import gloo, nccl, network, store
from abreast.distributed.shared import SharedMemory
from abreast.distributed.transport import Transport
from abreast.options.config import EngineConfig
from abreast.program.shard import shard
from abreast.runner.ceilings import Site
from abreast.runner.model import open_model
from abreast.runner.ranks import preflight, steps
from abreast.runner.ranks.brief import Brief
from abreast.runner.ranks.channel import Message
from abreast.runner.ranks.pinning import allot, pin
from abreast.runner.select import Share, select_backend

Reply = dict[str, Any]
_PATIENCE = 20
"""Times the time-out, for a transport's own waits. The caller's process sees all ranks, and so is the better judge."""


class Rank:
    def __init__(self, brief: Brief, address: str | None) -> None:
        self._brief, self._address = brief, address or network.LOOPBACK
        self._config = EngineConfig(**brief.options)
        self._size, self._on_gpu = self._config.tensor_parallel_size, self._config.device != "cpu"
        self._timeout = _PATIENCE * self._config.distributed_timeout_seconds
        self._store: Any = None
        self._transport: Transport | None = None
        self._command, self._entered = "", 0
        self._clocks = time.monotonic(), time.process_time()

    def obey(self, message: Message) -> tuple[Reply, list[memoryview]]:
        self._command = message.kind
        if message.kind == "step":
            return {}, [steps.as_blob(self._backend.run(steps.unpack(message)).words)]
        commands: dict[str, Any] = {
            "inspect": self._inspect,
            "connect": self._connect,
            "prove": self._prove,
            "prepare": self._prepare,
            "size": self._scratch,
            "load": self._load,
        }
        return commands[message.kind](**message.fields), []

    def pulse(self) -> Reply:
        """From another thread. ``done`` grows as long as the work goes on."""
        before, self._clocks = self._clocks, (time.monotonic(), time.process_time())
        if self._command == "step":
            turns = self._backend.turns
            on_cpu = self._clocks[1] - before[1] > 0.02 * (self._clocks[0] - before[0])
            # A GPU's work is waited for by spinning, so there only the turns tell.
            return {"done": turns, "busy": self._size == 1 or (on_cpu and turns % 2 == 0 and not self._on_gpu)}
        if self._command == "load":
            return {"done": self._backend.loaded_bytes}
        if self._command in ("connect", "prove"):
            return {"done": self._entered + (self._transport.turns if self._transport else 0)}
        with contextlib.suppress(AttributeError, psutil.Error):  # a download, or the reading of libraries
            counts = psutil.Process().io_counters()
            return {"done": (counts.read_chars + counts.write_chars) // MIB}
        return {"busy": True}

    def _inspect(self, index: int, neighbours: int) -> Reply:
        """This is rank ``index`` of the ``neighbours`` that have the same cores."""
        config, brief = self._config, self._brief
        self._allotment = allot(index, neighbours)
        self._model = open_model(dataclasses.replace(config, skip_tokenizer_init=True))
        if self._size > 1 and brief.segment is None:
            if self._on_gpu:
                nccl.prepare_environment(self._address, neighbours)
            else:
                network.chosen_interface(gloo.INTERFACE)
            store.torch_distributed()
            if brief.rank == 0:
                self._store = store.host_store((self._address, 0), self._timeout)
        facts = preflight.model_facts(self._model, config) | preflight.host_facts(config)
        return {"facts": facts, "store": [self._address, self._store.port] if self._store else None}

    def _connect(self, meeting: list[Any] | None) -> Reply:
        rank, size = self._brief.rank, self._size
        if self._brief.segment is not None:
            self._transport = SharedMemory(self._brief.segment, rank, size, self._timeout, self._allotment.crowded)
        elif meeting:
            keys = self._store or store.join_store((meeting[0], meeting[1]), self._timeout)
            self._entered = 1
            if self._on_gpu:
                import torch

                torch.cuda.set_device(self._config.device)
                self._transport = nccl.Nccl(nccl.nccl_group(keys, "engine", rank, size, self._timeout))
            else:
                self._transport = gloo.Gloo(keys, rank, size, self._address, self._timeout)
        return {"transport": self._transport and self._transport.name}

    def _prove(self) -> Reply:
        assert self._transport
        return preflight.prove(self._transport, self._config.device)

    def _prepare(self, sampleable: int) -> Reply:
        config, own = self._config, self._allotment
        threads = config.num_threads or min(own.threads, self._brief.most_threads or own.threads)
        program = shard(self._model.program, self._brief.rank, self._size, config.tp_compress == "int8")
        if isinstance(self._transport, SharedMemory):
            self._transport.crowded |= threads > max(own.threads, len(own.cpus))
        share = Share(program, self._model.source, sampleable, self._transport)
        backend = self._backend = select_backend(dataclasses.replace(config, num_threads=threads), share)
        # After compiling, which may use every core; before loading, so that the memory comes from this NUMA node.
        if own.cpus and not self._on_gpu:
            pin(own.cpus)
        return {
            "facts": {"arithmetic": backend.arithmetic},
            "site": dataclasses.asdict(Site.of(backend)),
            "summary": backend.summary,
            "method": backend.method,
            "overflow_advice": backend.overflow_advice,
            "drafts_pay": backend.drafts_pay,
        }

    def _scratch(self, **limits: int) -> Reply:
        return {"bytes": self._backend.scratch_bytes(Limits(**limits))}

    def _load(self, **limits: int) -> Reply:
        self._backend.load(Limits(**limits))
        return {}
