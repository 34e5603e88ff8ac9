"""The collectives over the GPUs' transport. Threads stand for ranks, the CPU for a GPU, and gloo for NCCL."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
from torch.distributed import HashStore, PrefixStore, ProcessGroupGloo

from abreast.distributed import wire
from abreast.distributed.gloo import Gloo
from abreast.distributed.group import Group, ProcessState
from abreast.distributed.nccl import Nccl


def test_tensors_on_gpus_never_pass_through_the_host(monkeypatch):
    store, form_of = HashStore(), wire.form_of
    monkeypatch.setattr(wire, "form_of", lambda value: dataclasses.replace(form_of(value), place="cuda"))
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    table = [[torch.randn((source + 2 * target) % 3, 3).bfloat16() for target in range(3)] for source in range(3)]
    blocks = torch.randn(3, 3, 5)

    def run(rank):
        @functools.cache
        def between(members):
            options = ProcessGroupGloo._Options()
            options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = timedelta(seconds=30)
            return Nccl(ProcessGroupGloo(PrefixStore(str(members), store), members.index(rank), len(members), options))

        state = ProcessState()
        state.gpu_transport = between
        world = Group(Gloo(store, rank, 3, "127.0.0.1", 30), rank, "cpu", state)
        passed = world.send(blocks, 0) if rank == 2 else world.recv(2) if rank == 0 else None
        return [
            (passed, blocks if rank == 0 else None),
            (world.all_to_all(table[rank]), [row[rank] for row in table]),
            (world.scatter(table[1] if rank == 1 else None, 1), table[1][rank]),
            (world.gather(table[rank][1], 2), [row[1] for row in table] if rank == 2 else None),
            (world.reduce(blocks[rank], 0, "min"), blocks.amin(0) if rank == 0 else None),
            (world.reduce_scatter(blocks[rank]), blocks[0, rank] + blocks[1, rank] + blocks[2, rank]),
            (world.broadcast(blocks if rank == 1 else None, 1), blocks),
            (world.all_gather(table[rank][0]), torch.cat([row[0] for row in table])),
        ]

    with ThreadPoolExecutor(3) as threads:
        for pairs in threads.map(run, range(3)):
            for got, wanted in pairs:
                torch.testing.assert_close(got, wanted, rtol=0, atol=0)
