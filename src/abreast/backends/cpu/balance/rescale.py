"""The pass that makes up for balanced channels, so that the program computes what it did."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from abreast.core.step import Array
from abreast.program.op import Access, Axis, Op, Operands, Paged, Routing, Split, Value
from abreast.program.ops import Attend, AttendLatent, Embed, Experts, HeadLinear, Linear, Store, StoreLatent
from abreast.program.program import Program
from abreast.weights.view import Weight

_MOST_RAISED = 8
"""In bits, of a channel of the KV cache under an adapter. What it adds to a channel that is all but dead in the base
model would otherwise overflow float16."""


@dataclass(frozen=True)
class Rescale(Op, axis=Axis.ROWS, split=Split.NONE, access=Access.NONE):
    """Multiplies each column by a power of two, which is exact."""

    out: Value
    x: Value
    shifts: tuple[bytes, ...]
    """The exponents, as int8. With a ``routing``, each expert has its own. Otherwise any second are for the tokens that
    have a LoRA adapter."""
    routing: Routing | None

    @property
    def by_adapter(self) -> bool:
        return self.routing is None and len(self.shifts) > 1

    def factors(self) -> Array:
        return np.ldexp(np.float32(1), np.frombuffer(b"".join(self.shifts), np.int8)).reshape(len(self.shifts), -1)

    def evaluate(self, given: Operands) -> Array:
        return np.asarray(given[self.x] * self.factors()[given[self.routing][0].ravel() if self.routing else 0])


def with_rescaling(program: Program, columns: Mapping[Weight, Array], stored: Mapping[int, Array]) -> Program:
    """The powers of two that divide the ``columns`` of matrices, and the values ``stored`` in the KV cache, by id."""
    ids, stores = program.new_ids(), dict[Paged, Op]()

    def of_matrix(weight: Weight) -> Array:
        return columns.get(weight.stored, np.zeros(weight.inputs.stop))[weight.inputs.start : weight.inputs.stop]

    def of_stored(value: Value) -> Array:
        return stored.get(value.id, np.zeros(value.width))

    def by_adapter(shifts: Array, sign: int = 1) -> list[Array]:
        """From shifts of the KV cache. Sequences with different adapters share no page."""
        differ = program.adapter_slots and shifts.min() < -_MOST_RAISED
        return [sign * shifts, sign * np.maximum(shifts, -_MOST_RAISED)] if differ else [sign * shifts]

    def by_query_head(op: Attend, value: Value) -> Array:
        heads = (np.arange(op.x.width // op.grain) + op.skip) // op.group
        return of_stored(value).reshape(-1, op.grain)[heads]

    def convert(part: tuple[Op, ...]) -> tuple[Op, ...]:
        result: list[Op] = []
        made: dict[object, Value] = {}

        def before(x: Value, *shifts: Array, routing: Routing | None = None) -> Value:
            if not any(each.any() for each in shifts):
                return x
            key = x, tuple(each.astype(np.int8).tobytes() for each in shifts), routing
            if key not in made:
                made[key] = replace(x, id=next(ids))
                result.append(Rescale(made[key], *key))
            return made[key]

        def append(op: Embed | Attend | AttendLatent, *shifts: Array) -> None:
            out = replace(op.out, id=next(ids)) if shifts[0].any() else op.out
            result.append(replace(op, out=out))
            if shifts[0].any():
                result.append(Rescale(op.out, out, tuple(each.astype(np.int8).tobytes() for each in shifts), None))

        for op in part:
            match op:
                case Embed():
                    append(op, of_matrix(op.table))
                case Linear():
                    result.append(replace(op, x=before(op.x, of_matrix(op.weight))))
                case Experts():
                    result.append(replace(op, x=before(op.x, *map(of_matrix, op.experts), routing=op.routing)))
                case Store():
                    stores[op.cache] = op
                    keys, values = (before(value, *by_adapter(of_stored(value), -1)) for value in op.inputs)
                    result.append(replace(op, keys=keys, values=values))
                case Attend():
                    of_keys, of_values = (by_query_head(op, value) for value in stores[op.cache].inputs)
                    append(replace(op, x=before(op.x, *by_adapter(of_keys))), *by_adapter(of_values))
                case HeadLinear():
                    result.append(replace(op, x=before(op.x, np.concatenate([of_matrix(it) for it in op.heads]))))
                case StoreLatent():
                    stores[op.cache] = op
                    latent, rotated = (before(value, *by_adapter(of_stored(value), -1)) for value in op.inputs)
                    result.append(replace(op, latent=latent, rotated=rotated))
                case AttendLatent():
                    of_latent, of_keys = (np.tile(of_stored(value), op.group) for value in stores[op.cache].inputs)
                    x, rotated = before(op.x, *by_adapter(of_latent)), before(op.rotated, *by_adapter(of_keys))
                    append(replace(op, x=x, rotated=rotated), *by_adapter(of_latent))
                case _:
                    balanced = op.matrices or isinstance(op.state, Paged)
                    assert not balanced, f"{type(op).__name__} cannot make up for balanced channels"
                    result.append(op)
        return tuple(result)

    return replace(program, body=convert(program.body), head=convert(program.head)) if columns or stored else program
