"""The self-test's harness. Each distinct stage of a model runs as a small program of its own, on made-up weights."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import fields, replace

import numpy as np

from abreast.backends.base import Limits, LocalExecutor, Shard
from abreast.backends.made_up_weights import INPUT, MadeUpWeights
from abreast.backends.worst_step import made_up_step
from abreast.core.step import EDIT, SAMPLE, Array, Step
from abreast.program.op import Access, Op, Operands, Paged, Routing, Value
from abreast.program.ops import AdaptedLayer, Dispatch, Embed, Mix, Select
from abreast.program.program import Program
from abreast.program.stages import Stage
from abreast.weights.adapter import Factors
from abreast.weights.source import QUANTIZED, WeightSource
from abreast.weights.view import Weight

TOKENS = 19
"""The rows of a made-up table: more than a page, and than any tile."""


class Disagreement(Exception):
    """A kernel's result is not the expected one."""


def signature(stage: Stage, source: WeightSource) -> Hashable:
    """Equal for stages that differ only by their layer."""

    def shape(held: object) -> Hashable:
        if isinstance(held, Weight):
            grouping = source.grouping(held) if (dtype := source.dtype(held)) in QUANTIZED else None
            return len(held.rows), held.columns, dtype, grouping and (*grouping[:3], bool(grouping.order))
        if isinstance(held, Value):
            return held.width, held.depth
        if isinstance(held, tuple):
            return len(held), *map(shape, held[:4])
        if isinstance(held, bytes):
            return len(held)
        return replace(held, layer=0) if isinstance(held, Paged) else held

    def kind(op: Op) -> Hashable:
        return type(op), *(shape(getattr(op, it.name)) for it in fields(op) if it.name != "layer")

    return tuple(map(kind, stage))


def distinct(stages: Iterable[Stage], source: WeightSource) -> list[Stage]:
    """The first stage with each signature."""
    found: dict[Hashable, Stage] = {}
    for stage in stages:
        found.setdefault(signature(stage, source), stage)
    return list(found.values())


def isolated(stage: Stage, program: Program, resize: Callable[[Op], Op] = lambda op: op) -> Program:
    """A stage, with made-up tables for its inputs. The head selects all that it computes for later ops.

    State and routings cannot be made up or read directly, so the ops that write and read them come along.
    """
    routings = {value for op in stage for value in (*op.inputs, op.output) if isinstance(value, Routing)}
    states = {op.state for op in stage if op.access is not Access.NONE}
    users = [next(op for op in program.body if it in op.inputs and op.matrices) for it in routings]
    partners = [op for op in program.body if op.state in states or op.output in routings]
    chosen = {id(op) for op in (*stage, *partners, *([] if any(op.matrices for op in stage) else users))}
    ops = [resize(op) for op in program.ops if id(op) in chosen]
    ids, body, head, made = program.new_ids(), list[Op](), list[Op](), set[Value | None]()

    def make_up(value: Value) -> Value:
        if value.depth == 1:
            body.append(Embed(value, Weight.whole(f"{INPUT} {len(body)}", TOKENS, value.width), "tokens"))
        else:
            body.append(Dispatch(value, make_up(Value(next(ids), value.width)), routing()))
        return value

    def routing() -> Routing:
        if not routings:  # an op between experts, which does not care how its rows were routed
            route = next(op for op in program.body if isinstance(op.output, Routing) and op.depth == stage[0].depth)
            append(route)
            routings.add(route.output)  # type: ignore[arg-type]
        return next(iter(routings))

    def append(op: Op) -> None:
        made.update([make_up(value) for value in dict.fromkeys(op.inputs) if value not in made], [op.output])
        body.append(op)

    make_up(Value(next(ids), 1))  # a program needs a table of tokens
    for op in ops:
        append(op)
    inner = {value for op in ops for value in op.inputs}
    later = {value for op in program.ops if id(op) not in chosen for value in op.inputs}
    for value in (op.output for op in ops if op.output and not isinstance(op.output, Routing)):
        if value in later or value not in inner:
            if value.depth > 1:
                body.append(Mix(mixed := Value(next(ids), value.width), value, routing()))
            head.append(Select(Value(next(ids), value.width), mixed if value.depth > 1 else value))
    return Program(tuple(body), tuple(head), program.context)


def _made_up_adapters(layer: AdaptedLayer) -> list[Factors]:
    """For up to two slots: one of the highest rank, and one of a lower."""
    whole, adapters = layer.weight.stored, []
    for rank in (layer.rank, (layer.rank + 1) // 2)[: layer.slots]:
        shapes = (rank, whole.columns), (len(whole.rows), rank)
        down, up = (np.random.default_rng(it).integers(-8, 8, it, np.int8) / np.float32(8) for it in shapes)
        adapters.append(Factors(down, up, 2 / math.sqrt(rank * whole.columns)))
    return adapters


def _slots_of(tokens: Array, program: Program) -> Array:
    return np.asarray((tokens + 1) % (1 + min(2, program.adapter_slots)), np.int32)


def with_made_up_adapters(executor: LocalExecutor, step: Step) -> Step:
    """Loads them, if the executor has slots. The tokens then take turns with each and with none."""
    for layer in (op.layer for op in executor.program.low_rank):
        for slot, factors in enumerate(_made_up_adapters(layer), 1):
            executor.load_adapter(slot, {layer.weight.name: factors})
    return replace(step, adapters=_slots_of(step.tokens, executor.program)) if executor.program.low_rank else step


def evaluate(program: Program, weights: MadeUpWeights) -> list[Array]:
    """What the definitions of its ops give for the tokens from 0 to TOKENS."""
    given: Operands = dict.fromkeys(("tokens", "positions", "types"), np.arange(TOKENS))
    given["adapters"] = _slots_of(given["tokens"], program)
    given |= {op.layer: _made_up_adapters(op.layer) for op in program.low_rank}
    for op in program.ops:
        given |= {it: weights.values(it)[:, slice(None) if it.is_matrix else 0] for it in op.weights}
        result = op.evaluate(given)
        if op.output:
            given[op.output] = result
    return [given[op.output] for op in program.head]


def compare(results: Sequence[Array], expected: Sequence[Array], tolerance: float) -> None:
    for got, wanted in zip(results, expected, strict=True):
        check_error(np.abs(got - wanted).max(), np.abs(wanted).max(), tolerance)


def check_error(error: float, largest: float, tolerance: float) -> None:
    """``tolerance`` is a share of the largest value."""
    if not error <= tolerance * largest:
        raise Disagreement(f"it is off by {error:.3g}, in values of up to {largest:.3g}")


class _Logits(MadeUpWeights):
    """Four tokens stand far above the rest, so that rounding cannot move a draw."""

    def values(self, weight: Weight) -> Array:
        values = super().values(weight)
        values[:, _PEAKS] = 30, 29.5, 29, 28.5
        return values


_PEAKS = [1, 3, 4, 7]


def sampler_case(real: WeightSource, width: int, sampleable: int) -> Shard:
    logits, table = Value(0, max(width, 8)), Weight.whole(INPUT, 8, max(width, 8))
    program = Program((Embed(logits, table, "tokens"),), (Select(replace(logits, id=1), logits),), 4)
    return Shard(program, _Logits(real), max(sampleable, 8))


def check_sampler(executor: LocalExecutor) -> None:
    """Loads an executor of ``sampler_case``. The picks: greedy with a penalty, drawn, drawn with filters, scored."""
    executor.load(limits := Limits(4, 4, 4, (2,)))
    step = replace(made_up_step([4], limits), edits=np.array([(_PEAKS[0], 0, 2, 1)], EDIT))
    picks = step.picks
    picks["target"], picks["top"], picks["noise"], picks["edits"][0] = [SAMPLE] * 3 + [_PEAKS[3]], 2, 0.8, 1
    picks["temperature"], picks["top_k"], picks["top_p"] = [0, 1, 1, 0], [0, 0, 3, 0], [1, 1, 0.7, 1]
    records, places = executor.run(step).records(0, 4, 2), np.array([1, 2, 1, 3])
    logprobs = np.arange(4) / -2 - np.logaddexp.reduce(np.arange(4) / -2)
    exact = np.take(_PEAKS, places), places + 1, np.array(_PEAKS[:2])
    compare([records[name] for name in ("token", "rank", "top_tokens")], exact, 0)
    compare([records["logprob"], records["top_logprobs"]], [logprobs[places], logprobs[:2]], 1e-3)
