"""A script for three ranks. Each knows what the others hold, and so checks its results against NumPy."""

import re

import numpy as np
import pytest
import torch

import abreast

world = abreast.distributed.init(timeout=60)
rank = world.rank
assert (world.size, world.device) == (3, "cpu") and abreast.distributed.init() is world


def same(got, wanted):
    assert type(got) is type(wanted) and got.dtype == wanted.dtype and got.shape == wanted.shape, (got, wanted)
    assert (got == wanted).all()


rng = np.random.default_rng(0)
for _ in range(40):
    dtype, shape = rng.choice(["f4", "f8", "f2", "i1", "u8", "?", "c8"]), rng.integers(0, 5, rng.integers(1, 4))
    axis = rng.integers(-len(shape), len(shape))
    shapes = [[rng.integers(0, 4) if at == axis % len(shape) else n for at, n in enumerate(shape)] for _ in range(3)]
    parts = [(100 * rng.random(each[::-1])).astype(dtype).T for each in shapes]
    same(world.all_gather(parts[rank], axis=axis), np.concatenate(parts, axis))
    if dtype != "u8":
        same(world.all_gather(torch.from_numpy(parts[rank]), axis), torch.from_numpy(np.concatenate(parts, axis)))

large = [rng.random(size, np.float32) for size in (700_001, 3, 262_144)]
same(world.all_gather(large[rank]), np.concatenate(large))
same(world.broadcast(large[0] if rank == 2 else None, src=2), large[0])
same(world.all_gather(rank), np.arange(3))
same(world.all_gather(np.array([rank], ">i4" if rank else "<i4")), np.arange(3, dtype="i4"))
same(world.all_gather(np.broadcast_to(np.int8(rank), 1)), np.arange(3, dtype="i1"))

terms = rng.standard_normal((3, 1000)).astype("f4")
kept = terms.copy()
for op, wanted in {"sum": terms[0] + terms[1] + terms[2], "max": terms.max(0), "min": terms.min(0)}.items():
    same(world.all_reduce(terms[rank], op), wanted)
same(terms, kept)
same(world.all_reduce(rank + 2, "prod"), np.array(24))
half = torch.tensor(rank + 0.5, dtype=torch.bfloat16, requires_grad=True)
same(world.all_reduce(half), torch.tensor(4.5, dtype=torch.bfloat16))
same(world.broadcast(half if rank == 1 else None, 1), torch.tensor(1.5, dtype=torch.bfloat16))
assert not world.all_reduce(half).requires_grad
mixed = torch.ones(2) if rank else np.ones(2, "f4")
same(world.all_reduce(mixed), 3 * mixed)

own = world.subgroup([2, 0] if rank != 1 else [1])
same(own.all_gather([rank]), np.array([2, 0] if rank != 1 else [1]))
assert own.local_rank == world.local_rank and (own.subgroup([0]) is None) == (rank == 0)


def refused(call, pattern):
    with pytest.raises(abreast.distributed.CollectiveError) as caught:
        call()
    assert re.search(pattern, str(caught.value)), caught.value


odd = rank == 1
refused(
    world.barrier if odd else lambda: world.all_gather([1]), r"ranks 0 and 2 called all_gather\(.*rank 1 called barrier"
)
refused(lambda: world.all_gather(np.ones((2, 3 + odd))), r"float64\[2, 3\].*float64\[2, 4\].*that axis alone")
refused(lambda: world.all_gather(np.ones(2, "f4" if odd else "f8")), r"rank 1 called all_gather\(float32")
refused(lambda: world.all_gather(np.ones((2, 2)), axis=int(odd)), "axis=0.*axis=1")
refused(lambda: world.all_gather(np.ones(2), axis=3 * odd), "axis must be from -1 to 0")
refused(lambda: world.all_gather({"a": 1} if odd else [1]), "must be numbers.*'a'")
refused(lambda: world.all_reduce(1, "max" if odd else "sum"), "op='sum'.*op='max'")
refused(lambda: world.all_reduce(1, "mean"), "op must be one of")
refused(lambda: world.broadcast(1, src=rank), "src=0.*src=1.*src=2")
refused(lambda: world.broadcast(None), "must be numbers.*None")
refused(lambda: world.broadcast(1, src=3), "from 0 to 2")
refused(lambda: world.broadcast(np.ones(1 + odd)), "same shape")
refused(lambda: world.subgroup([1, 2] if odd else [0, 1]), "same list")
for ranks in ([], [0, 0], [3], 2, ["a"]):
    refused(lambda: world.subgroup(ranks), "different ranks")  # noqa: B023
twin = world.subgroup([2, 1, 0])
refused((twin if odd else world).barrier, r"on the group \[2, 1, 0\]")
same(world.all_reduce(1), np.array(3))
print("all is well")
