"""The adapter pass: gives linear layers room for LoRA adapters.

It runs on a rank's share. Where a layer is split by its outputs, the rank computes all of the thin product and its own
columns of the wide one, so the bits are those of one rank. Where it is split by its inputs, so is the thin product, and
the layer's all-reduce adds up the adapter's terms too. Nothing more passes between ranks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from abreast.program.op import Op
from abreast.program.ops import AdaptedLayer, Linear, LowRank
from abreast.program.program import Program
from abreast.weights.view import Weight


class AdapterRoom(NamedTuple):
    slots: int
    """The adapters that one step may have."""
    rank: int
    layers: Sequence[str]
    """The names of the weights that an adapter may change."""
    precise: bool


def adaptable(program: Program) -> dict[str, Weight]:
    """The whole matrices of the plain linear layers, under their names."""
    layers = (op.weight for op in program.ops if isinstance(op, Linear) and op.depth == 1)
    return {weight.name: weight.stored for weight in layers if weight.expert is None and not weight.swapped}


def with_adapters(program: Program, room: AdapterRoom | None) -> Program:
    """The new ops follow a whole run of linear layers, which can then still be one stage."""
    if room is None:
        return program
    ids, names = program.new_ids(), set(room.layers)

    def convert(part: tuple[Op, ...]) -> tuple[Op, ...]:
        result: list[Op] = []
        pending: list[LowRank] = []
        for op in part:
            if not isinstance(op, Linear) or any(it.out == op.x for it in pending):
                result, pending = result + pending, []
            if isinstance(op, Linear) and op.weight.name in names:
                layer = AdaptedLayer(op.weight, room.slots, room.rank, room.precise)
                pending.append(LowRank(op.out, base := replace(op.out, id=next(ids)), op.x, layer))
                op = replace(op, out=base)
            result.append(op)
        return (*result, *pending)

    whole = program.whole and with_adapters(program.whole, room)
    return replace(program, body=convert(program.body), head=convert(program.head), whole=whole)
