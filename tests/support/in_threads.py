"""Ranks as threads of the test's own process, since each worker would take seconds to import torch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import torch

from abreast.backends.base import Limits, Shard
from abreast.backends.worst_step import made_up_step
from abreast.distributed.gloo import Gloo
from abreast.distributed.nccl import Nccl
from abreast.runner.ranks.shares import share_of, stage_ranks
from abreast.runner.select import select_executor


def over_gloo(store, rank, members, backend="torch"):
    """For the torch backend, the transport of the GPUs, with gloo in place of NCCL."""
    store, rank = torch.distributed.PrefixStore(str(members), store), members.index(rank)
    if backend == "cpu":
        return Gloo(store, rank, len(members), "127.0.0.1", 30)
    kind = torch.distributed.ProcessGroupGloo
    options = kind._Options()
    options._devices, options._timeout = [kind.create_device(hostname="127.0.0.1")], timedelta(seconds=30)
    return Nccl(kind(store, rank, len(members), options))


def logits_on_threads(config, model, ids, adapter=None):
    """After each of the ids. The stages run one after another, and ``adapter`` is the factors of slot 1."""
    count, store, size = len(ids), torch.distributed.HashStore(), config.tensor_parallel_size
    limits = Limits(count, count, count, (2 + count // 16,) * len(model.program.windows), states=2)
    step = made_up_step([count], limits, own_pages=True)
    step.tokens[:] = ids
    step = replace(step, adapters=0 * step.tokens + 1) if adapter else step

    def run(rank, message):
        program = share_of(config, rank, model.program, model.source, model.adapters.room)
        transport = over_gloo(store, rank, stage_ranks(config, rank // size), config.backend) if size > 1 else None
        plain = replace(config, device="cpu", deterministic=False)
        with contextlib.closing(
            select_executor(plain, Shard(program, model.source, model.sampleable, transport))
        ) as it:
            it.load(limits)
            if adapter:
                it.load_adapter(1, adapter)
            if message is not None:
                it.incoming(count)[:] = message
            it.run_body(step)
            it.run_head(step, slice(0, count))
            return it.outgoing(count).copy() if program.message_widths[1] else it.read(program.logits)

    results = [None] * size
    with ThreadPoolExecutor(size) as threads:
        for stage in range(config.pipeline_parallel_size):
            results = list(threads.map(run, stage_ranks(config, stage), results))
    return results[0]
