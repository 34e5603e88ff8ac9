"""Holds every kernel that a model uses to its op's NumPy definition, before the model is loaded."""

import contextlib
from dataclasses import replace

from abreast.backends import self_test
from abreast.backends.base import Limits, Shard
from abreast.backends.cpu.balance.shard import balanced
from abreast.backends.cpu.compiler.load import load_kernels
from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cpu.executor import CpuExecutor
from abreast.backends.cpu.forms import FORMS
from abreast.backends.cpu.registry import entry
from abreast.backends.cpu.weights.fixed_point import FixedPoint, through_q8
from abreast.backends.made_up_weights import MadeUpWeights
from abreast.backends.self_test import TOKENS, Disagreement
from abreast.backends.worst_step import made_up_step
from abreast.core.errors import BackendError
from abreast.core.step import Array
from abreast.program.op import Op
from abreast.program.ops import Attend, Embed
from abreast.weights.view import Weight

_RESUMED, _SNAPSHOT = 7, 2
"""A token, and the slot that keeps the recurrent state before it."""


class _RoundedTables(MadeUpWeights):
    """A lookup has no sum in which errors of rounding would cancel, so it is held to the rounded values."""

    def values(self, weight: Weight) -> Array:
        return through_q8(super().values(weight))


def tested_executor(shard: Shard, forms: dict[str, str], threads: int, target: Target) -> CpuExecutor:
    """``forms`` are the fixed-point forms to use."""
    (program, source), made_up = balanced(shard, forms), MadeUpWeights(shard.source)
    executor = CpuExecutor(shard._replace(program=program, source=source), threads, target)

    def small(op: Op) -> Op:
        return case(op, shard.source) if (case := entry(op).case) else op

    originals = {small(op): op for (op,) in self_test.distinct(zip(program.ops), source)}
    cases = {
        op: Shard(self_test.isolated((originals[op],), program, small), FixedPoint(made_up, source.forms), 1)
        for (op,) in self_test.distinct(zip(originals), source)
        if entry(op).case
    }
    runs = {op: CpuExecutor(case, 1, target) for op, case in cases.items()}
    sampler = CpuExecutor(self_test.sampler_case(shard.source, 300, 300), 1, target)
    # All at once, since each round of compiling starts Numba anew.
    load_kernels(executor.kernels.union(*(run.kernels for run in (sampler, *runs.values()))), target)
    name = "sampling"
    try:
        with contextlib.closing(sampler):
            self_test.check_sampler(sampler)
        for op, run in runs.items():
            name = " ".join([*{source.dtype(weight) for weight in op.matrices}, type(op).__name__])
            with contextlib.closing(run):
                if isinstance(op, Embed) and source.dtype(op.table) == "q8":
                    _check(run, _RoundedTables(shard.source), 1e-3)
                elif isinstance(op, Attend) and op.cache.dtype == "int8":  # AMX takes a prompt, but not one token
                    _check(run, made_up, 0.02, again_from=TOKENS - 1)
                else:
                    _check(run, made_up, _tolerance(name.split()[0]), _RESUMED if run.program.recurrent else 0)
    except Disagreement as error:
        raise BackendError(f"the {name} kernel for {target.name} disagrees with NumPy ({error})") from None
    return executor


def _tolerance(dtype: str) -> float:
    """The made-up weights and inputs are exact, unless they are rounded to 4 bits or to bytes."""
    form = FORMS.get(dtype)
    if form is None or form.input_bytes == 2:
        return 1e-3
    return 0.15 if form.rotated and form.kind.table else 0.02


def _check(run: CpuExecutor, weights: MadeUpWeights, tolerance: float, again_from: int = 0) -> None:
    """It may then run the later tokens again, from the state that it kept before them."""
    run.load(limits := Limits(TOKENS, TOKENS, TOKENS, (3,), states=_SNAPSHOT + 1))
    expected = self_test.evaluate(run.program, weights)
    for first in sorted({0, again_from}):
        step = made_up_step([TOKENS - first], limits, own_pages=True)
        step = replace(step, tokens=step.positions, types=step.positions)
        if first:
            step.state_in[0] = _SNAPSHOT
        else:
            step.state_out[_RESUMED - 1] = _SNAPSHOT
        run.run_body(step := self_test.with_made_up_adapters(run, step))
        run.run_head(step, slice(0, TOKENS - first))
        results = [run.read(op.output) for op in run.program.head if op.output]
        self_test.compare(results, [each[first:] for each in expected], tolerance)
