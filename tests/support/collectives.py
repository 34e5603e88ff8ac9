"""A script for three ranks. Each knows what the others hold, and so checks its results against NumPy."""

import re

import numpy as np
import pytest
import torch

import abreast

world = abreast.distributed.init(timeout=60)
rank = world.rank
assert (world.size, world.device) == (3, "cpu") and abreast.distributed.init() is world
dist, every = abreast.distributed, range(3)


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


def all_same(got, wanted):
    for pair in zip(got, wanted, strict=True):
        same(*pair)


for turn, dtype in enumerate(["f4", "i1", "?", "c8", "f2", "f8"]):
    kind, root = torch.from_numpy if turn % 2 else np.asarray, turn % 3
    rows = rng.integers(0, 4, (3, 3)) * (50_000 if dtype == "f8" else 1)  # some empty, and some larger than an outbox
    table = [[kind((100 * rng.random((3, count))).astype(dtype).T) for count in counts] for counts in rows]
    all_same(world.all_to_all(table[rank]), [row[rank] for row in table])
    same(world.scatter(table[root] if rank == root else None, root), table[root][rank])
    gathered = world.gather(table[rank][0], root)
    all_same(gathered or [], [row[0] for row in table] if rank == root else [])
    assert (gathered is None) == (rank != root)
    if rank == root:  # the third rank goes ahead meanwhile
        world.send(table[0][0], (root + 1) % 3)
    elif rank == (root + 1) % 3:
        same(world.recv(root), table[0][0])

blocks = rng.standard_normal((3, 3, 5)).astype("f4")
same(world.reduce_scatter(blocks[rank]), blocks[0, rank] + blocks[1, rank] + blocks[2, rank])
same(world.reduce_scatter(list(torch.from_numpy(blocks[rank])), "max"), torch.from_numpy(blocks.max(0)[rank]))
same(world.all_reduce(np.float32(rank), "avg"), np.array(1, "f4"))
total = world.reduce(terms[rank], 1)
assert total is None if rank != 1 else (total == terms[0] + terms[1] + terms[2]).all()
assert not np.shares_memory(world.alltoall(blocks[rank])[rank], blocks)
same(world.scatter([[1], [2], [3]], 2, like=torch.zeros(1, dtype=torch.long)), torch.tensor([rank + 1]))
for turn in range(30):  # a ring in which ranks overtake each other, and none may be taken for stuck
    if rank == turn % 3:
        same(world.recv((rank - 1) % 3), np.array(turn))
    world.send(turn, (rank + 1) % 3)
    if rank != turn % 3:
        same(world.recv((rank - 1) % 3), np.array(turn))
if rank != 1:
    own.send(rank, 1) if rank == 2 else same(own.recv(0), np.array(2))


def plain_data(n):
    return {"n": n, (n, None): [2**70, -0.5, float("inf"), 1j, True, "你\ud800", b"\0" * n], 3: ({n}, frozenset(), [])}


assert repr(world.all_gather_object(plain_data(rank))) == repr([plain_data(n) for n in every])
for n, (array, tensor, scalar) in enumerate(world.all_gather_object((large[rank], half, np.int16(rank)))):
    all_same((array, tensor, scalar), (large[n], torch.tensor(n + 0.5, dtype=torch.bfloat16), np.int16(n)))

assert (dist.init_parallel_env(), dist.get_rank(), dist.get_world_size()) == (world, rank, 3)
for kind in (np.array, torch.tensor):
    x, parts = kind([rank, 1]), [kind([10 * rank + n, 0]) for n in every]
    dist.all_gather(out := [], x)
    all_same(out, [kind([n, 1]) for n in every])
    dist.alltoall(out, parts)
    dist.alltoall(parts, older := [])
    all_same(out + older, 2 * [kind([10 * n + rank, 0]) for n in every])
    dist.gather(x, out := [], dst=1)
    all_same(out, [kind([n, 1]) for n in every] if rank == 1 else [])
    dist.reduce(x, dst=0, op=dist.ReduceOp.MAX)
    same(x, kind([rank or 2, 1]))
    dist.all_reduce(x, sync_op=False).wait()
    same(x, kind([5, 3]))
    dist.reduce_scatter(x, parts)
    same(x, kind([30 + 3 * rank, 0]))
    dist.scatter(x, parts, src=1)
    same(x, kind([10 + rank, 0]))
    ends = dist.new_group([2, 0])
    dist.broadcast(x, src=2, group=ends)
    same(x, kind([11 if rank == 1 else 12, 0]))
    dist.send(parts[1], dst=2, group=ends) if rank == 0 else dist.recv(x, src=0, group=ends)
    same(x, kind([[12, 11, 1][rank], 0]))
    assert dist.get_rank(ends) == [0, -1, 1][rank]
dist.all_gather_object(out := [], {"rank": rank})
dist.barrier()
assert out == [{"rank": n} for n in every]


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
refused(lambda: world.gather(1, dst=int(odd)), r"ranks 0 and 2 called gather\(.*dst=0.*rank 1 called gather\(.*dst=1")
refused(lambda: world.gather(np.ones((1, 1 + odd))), "first axis alone")
refused(lambda: world.reduce(np.ones(1 + odd)), "reduce needs the same shape")
refused(lambda: world.reduce(1, 0, "max" if odd else "sum"), "op='sum'.*op='max'")
refused(lambda: world.reduce(1, 0, "avg"), "floating-point")
refused(lambda: world.reduce(1, 3), "dst must be.*from 0 to 2")
refused(lambda: world.scatter([1, 2]), "a list of 3")
refused(lambda: world.scatter([1, 2, 3], src=rank), "src=0.*src=1.*src=2")
refused(lambda: world.scatter([1, 2, 3], like=0.5 if odd else None), r"rank 1 called scatter\(float64.*expects")
refused(lambda: world.reduce_scatter([[1], [2] * (1 + odd), [3]]), r"rank 1 called.*int64\[2\].*same shapes")
refused(lambda: world.all_to_all([1, 2, 0.5 if odd else 3]), "rank 1 called.*float64.*one dtype")
refused(lambda: world.all_to_all([1, 2, "x" if odd else 3]), "must be numbers")
refused(lambda: world.all_gather_object({"f": [print] if odd else 1}), "rank 1 called.*not the builtin_function")
refused(lambda: world.all_gather_object(np.array([print])), "not the ndarray")
out.append(out)
refused(lambda: world.all_gather_object(out), "holds itself")
refused(lambda: dist.all_reduce([1]), r"cannot write it into \[1\]")
refused(lambda: dist.reduce_scatter(np.zeros(2), [1, 2, 3]), r"got int64\[\], and cannot write it into float64\[2\]")
refused(lambda: world.send(1, rank), "another rank")
refused(lambda: world.all_gather_object(print if odd else rank * "x"), r"0 and 2 called all_gather_object\(\.\.\.\);")
refused(lambda: dist.reduce(np.ones(2), dst=5 if odd else 0), r"rank 1 called reduce\(dst=5\).*ranks 0, 1 and 2\.")
if ends:
    refused(lambda: dist.broadcast(np.ones(2), 1, ends), r"broadcast\(src=1\)\. src is a rank of the world.*0 and 2\.")
    refused(lambda: dist.send(np.ones(2), rank, ends), rf"rank {rank} called send\(dst={rank}\).* another one")
if rank < 2:
    refused(lambda: world.send(1, 1 - rank), r"rank 0 called send.*rank 1 called send.*needs a recv")
    refused(lambda: world.recv(1 - rank), r"rank 0 called recv\(src=1\); rank 1 called recv\(src=0\)")
    refused(lambda: world.recv(0, like=[1]) if odd else world.send([1, 2], 1), r"int64\[2\].*int64\[1\].*expects")
    refused(lambda: world.recv(0) if odd else world.send("x", 1), "must be numbers")
refused(lambda: world.send(1, 2) if odd else world.barrier(), r"ranks 0 and 2 called barrier.*rank 1 called send")
calls = [lambda: world.send(1, 1), lambda: world.recv(2), world.barrier]
refused(calls[rank], r"rank 0 called send.*rank 1 called recv\(src=2\); rank 2 called barrier")
twin = world.subgroup([2, 1, 0])
refused((twin if odd else world).barrier, r"on the group \[2, 1, 0\]")
same(world.all_reduce(1), np.array(3))
print("all is well")
# The last to come sees the circle, and the others see it end.
refused(lambda: world.send(1, (rank + 1) % 3), r"waits for rank \d, which waits for rank \d, which waits|has ended")
