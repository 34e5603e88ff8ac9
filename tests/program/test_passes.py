"""The passes follow an op's traits, and nothing falls to a default."""

from dataclasses import dataclass

import numpy as np
import pytest

from abreast import AbreastError
from abreast.backends.base import Shard
from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cpu.executor import CpuExecutor
from abreast.backends.cpu.registry.rows import NORM
from abreast.program.builder import Builder
from abreast.program.op import Access, Axis, Op, Paged, Split, Value
from abreast.program.ops import Gather
from abreast.program.shard import most_ranks, shard
from abreast.program.stages import stages

from support.programs import MemoryWeights


@dataclass(frozen=True)
class Scan(Op, axis=Axis.SERIAL, split=Split.NONE, access=Access.NONE):
    out: Value
    x: Value

    def evaluate(self, given):
        return given[self.x].cumsum(0)


def with_scan():
    b = Builder()
    x = b.embed("x", 9, 8)
    b.select(b.add(b.emit(Scan, 8, b.add(x, x)), x))
    return b.program(16)


@pytest.mark.parametrize("missing", ["axis", "split", "access"])
def test_an_op_without_a_trait_cannot_be_defined(missing):
    traits = {"axis": Axis.ROWS, "split": Split.NONE, "access": Access.NONE}
    del traits[missing]
    with pytest.raises(TypeError, match=missing):
        type("Vague", (Op,), {}, **traits)


def test_an_op_that_is_not_parallel_by_rows_has_a_stage_of_its_own():
    assert [len(stage) for stage in stages(with_scan().body)] == [2, 1, 1]


def test_an_op_without_a_kernel_is_refused_by_name():
    with pytest.raises(AbreastError, match="Scan"):
        CpuExecutor(Shard(program := with_scan(), MemoryWeights(program, "f32"), 8), 1, Target.host())


def test_a_record_takes_all_its_fields_and_no_other():
    fields = dict.fromkeys(NORM.names, 0)
    with pytest.raises(TypeError, match="epsilon"):
        NORM(**fields, epsilon=1)
    del fields["eps"]
    with pytest.raises(TypeError, match="eps"):
        NORM(**fields)


@pytest.mark.parametrize("formula", ["mish(x)", "x ** 2", "x + z", "x.real", "x + narrow"])
def test_a_formula_that_no_backend_knows_is_refused(formula):
    b = Builder()
    x = b.embed("x", 9, 8)
    with pytest.raises(ValueError, match=r"no backend knows|one shape"):
        b.elementwise(formula, x=x, **({"narrow": b.columns(x, 0, 4)} if "narrow" in formula else {}))


def test_layers_with_one_window_form_a_group_whatever_their_heads():
    b = Builder()
    x = b.embed("x", 9, 8)
    for head_dim, window in [(8, 4), (4, None), (2, 4), (4, 9)]:
        x = b.attention(x, x, x, head_dim, window=window)
    b.select(x)
    program = b.program(16)
    assert program.windows == (None, 9, 4) and [program.group(it) for it in program.caches] == [2, 0, 2, 1]
    assert program.caches[2] == Paged(2, 4, 2, 4)


def evaluate(programs, weights):
    """All ranks in step, by the ops' definitions. Returns rank 0's logits."""
    ranks = [dict.fromkeys(("tokens", "positions"), np.arange(9)) for _ in programs]
    lists = [list(program.ops) for program in programs]
    while lists[0]:
        for given, ops in zip(ranks, lists, strict=True):
            while ops and not isinstance(op := ops[0], Gather):
                for weight in op.weights:
                    given[weight] = weights[weight.name][weight.rows]
                if op.split is Split.IDS:
                    given[op.out] = given[op.table].take(np.arange(9) - op.table.rows.start, 0, mode="clip")
                else:
                    given[op.output or op] = op.evaluate(given)
                del ops[0]
        if lists[0]:
            gathers = [ops.pop(0) for ops in lists]
            parts = [given[op.x] for given, op in zip(ranks, gathers, strict=True)]
            rows = [part[own] for part, own in zip(parts, gathers[0].parts, strict=True)] if gathers[0].by else None
            for given, op in zip(ranks, gathers, strict=True):
                given[op.out] = np.concatenate(rows) if rows else np.concatenate(parts, 1)
    return ranks[0][programs[0].logits]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_sharding_keeps_the_result_where_heads_come_from_views_whole_norms_and_shared_values(size):
    b = Builder()
    x = b.embed("x", 9, 24)
    fused, shared = b.linear(x, "fused", 40), b.linear(x, "kv", 8)
    q = b.rms_norm(b.columns(fused, 0, 24), "whole", 0.1)
    x = b.add(x, b.attention(q, b.elementwise("x / 4", x=shared), shared, 4, window=5))
    gate = b.elementwise("sigmoid(x)", x=b.linear(x, "gate", 32))
    y = b.attention(b.linear(x, "q", 32), b.columns(fused, 24, 32), b.columns(fused, 32, 40), 8, scale=0.01)
    b.elementwise("tanh(x / 9)", x=b.linear(b.select(b.elementwise("x * y", x=y, y=gate)), "head", 11))
    program = b.program(16)
    weights = MemoryWeights(program, "f32")
    assert most_ranks(program) == 4
    shards = [shard(program, rank, size) for rank in range(size)]
    np.testing.assert_allclose(evaluate(shards, weights), evaluate([program], weights), atol=1e-9)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_sharding_cuts_vectors_with_their_columns_and_repeats_a_single_column(size):
    b = Builder()
    x = b.embed("x", 9, 24)
    q = b.rms_norm(b.linear(x, "q", 20), "by head", 0.1, 4, shared=False)
    k = b.rms_norm(b.rms_norm(b.linear(x, "k", 20), None, 0.1, 4), "shared", 0.1, 4)
    y = b.linear(b.attention(q, k, k, 4, scale=0.01), "o", 24)
    gate = b.elementwise("sigmoid(x / 9)", x=b.linear(x, "gate", 1))
    x = b.elementwise("g * y * mix + s", g=gate, y=y, mix=b.vector("mix", 24), s=b.vector("scalar", 1))
    b.linear(b.select(x), "head", 11)
    program = b.program(16)
    weights, shards = MemoryWeights(program, "f32"), [shard(program, rank, size) for rank in range(size)]
    assert most_ranks(program) == 5
    assert sum(isinstance(op, Gather) for op in shards[0].body) == 3  # the embedding, the heads and the result
    np.testing.assert_allclose(evaluate(shards, weights), evaluate([program], weights), atol=1e-9)
