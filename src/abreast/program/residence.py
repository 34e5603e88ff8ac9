"""Which matrices stay in the device's memory when not all fit. Vectors are small, and always stay."""

from collections.abc import Callable, Hashable, Mapping

from abreast.core.notices import notice
from abreast.core.sizes import format_size
from abreast.program.op import Op, Routing, Split
from abreast.program.program import Program
from abreast.weights.source import WeightSource
from abreast.weights.view import Weight


def _is_routed(op: Op) -> bool:
    """A token then reads only some of its matrices."""
    return any(isinstance(value, Routing) for value in op.inputs)


def choose_absent(program: Program, source: WeightSource, size: Callable[[Weight], int], room: int) -> set[Hashable]:
    """The identities of the matrices that do not get into ``room`` bytes.

    Those that a token reads most of stay first: the head, dense layers, experts, and then embeddings. Where only some
    of a kind fit, they are spread over the layers, so that there is something to compute while the next is fetched.
    """
    layers = [op for op in program.body if op.matrices and op.split is not Split.IDS]
    kinds = [
        [op for op in program.head if op.matrices],
        [op for op in layers if not _is_routed(op)],
        [op for op in layers if _is_routed(op)],
        [op for op in program.body if op.split is Split.IDS],
    ]
    seen: set[Hashable] = set()
    absent: set[Hashable] = set()
    for kind in kinds:
        sizes = [{source.identity(weight): size(weight) for weight in op.matrices} for op in kind]
        sizes = [own for own in sizes if not seen & own.keys()]
        seen.update(*sizes)
        left = sum(sum(own.values()) for own in sizes)
        share, credit = room / max(left, 1), 0.0
        for own in sizes:
            needed = sum(own.values())
            credit += share * needed
            if needed <= room and (credit >= needed / 2 or left <= room):
                room, credit = room - needed, credit - needed
            else:
                absent.update(own)
            left -= needed
    return absent


def tell_speed(program: Program, source: WeightSource, absent: Mapping[Hashable, int], home: str, speed: float) -> None:
    """``absent`` gives their sizes, ``home`` where they are, and ``speed`` the bytes a second at which they come."""
    each = 0.0
    for op in program.ops:
        if op.matrices and op.split is not Split.IDS:
            share = op.depth / len(op.matrices) if _is_routed(op) else 1
            each += share * sum(absent.get(source.identity(it), 0) for it in op.matrices)
    outlook = "A token needs next to none of that."
    if each:
        outlook = (
            f"A token needs {format_size(each)} of that, at {format_size(speed)}/s. So expect at most "
            f"{float(f'{speed / each:.2g}'):g} tokens/s from one stream; the streams of a batch share each read."
        )
    notice(f"{format_size(sum(absent.values()))} of the weights stay {home}. {outlook}")
