"""Balances a shard. What was measured is kept on disk, so that a restart reads no tensor."""

import contextlib
import json
from typing import NamedTuple

import numpy as np
import xxhash

from abreast.backends.base import Shard
from abreast.backends.cpu.balance.columns import measure_columns
from abreast.backends.cpu.balance.kv_cache import measure_kv_cache
from abreast.backends.cpu.balance.rescale import with_rescaling
from abreast.backends.cpu.weights.file import version_of
from abreast.backends.cpu.weights.fixed_point import FixedPoint
from abreast.core.step import Array
from abreast.program.program import Program
from abreast.system import disk_cache
from abreast.weights.source import STORAGE, WeightSource
from abreast.weights.view import Weight


class _Measured(NamedTuple):
    """Matrices are named by their place in a list, and values by their id. Shifts are in hexadecimal."""

    columns: list[tuple[int, str]]
    uneven: list[int]
    stored: list[tuple[int, str]]


def balanced(shard: Shard, by_dtype: dict[str, str]) -> tuple[Program, FixedPoint]:
    """The shard in these fixed-point forms. A 16-bit layer that balancing cannot even out keeps its floats."""
    program, floats = shard.program, shard.source.unrounded()
    source = FixedPoint.of(shard.source, program, by_dtype)
    matrices = dict.fromkeys(weight.stored for op in program.ops for weight in op.matrices)
    rounded = [it for it in matrices if floats.dtype(it) in STORAGE and source.dtype(it) not in STORAGE]
    measured = _Measured([], [], []) if shard.dry_run else _kept(program, floats, rounded)

    uneven = {rounded[index].name for index in measured.uneven if source.dtype(rounded[index]) == "q16"}
    for op in program.ops:  # one kernel serves all the experts of a layer
        if any(weight.name in uneven for weight in op.matrices):
            uneven.update(weight.name for weight in op.matrices)
    forms = {name: form for name, form in source.forms.items() if name not in uneven}
    columns = {rounded[index]: _shifts(text) for index, text in measured.columns if rounded[index].name not in uneven}
    stored = {value: _shifts(text) for value, text in measured.stored}
    return with_rescaling(program, columns, stored), FixedPoint(shard.source, forms, columns)


def _shifts(text: str) -> Array:
    return np.frombuffer(bytes.fromhex(text), np.int8)


def _measure(program: Program, floats: WeightSource, rounded: list[Weight]) -> _Measured:
    sizes = [measure_columns(floats, weight) for weight in rounded]
    return _Measured(
        [(index, it.shifts.tobytes().hex()) for index, it in enumerate(sizes) if it.shifts.any()],
        [index for index, it in enumerate(sizes) if not it.even],
        [(value.id, shifts.tobytes().hex()) for value, shifts in measure_kv_cache(program, floats) if shifts.any()],
    )


def _kept(program: Program, floats: WeightSource, rounded: list[Weight]) -> _Measured:
    if floats.stamp() is None:
        return _measure(program, floats, rounded)
    description = f"{floats.origin}: sizes of channels"
    entry = disk_cache.Entry("converted", f"{description} {program.ops} {rounded}", version_of(floats))
    with entry.lock():
        match entry.notes():
            case {"text": str(text), "hash": found} if found == _hash(text):
                return _Measured(*json.loads(text))
        measured = _measure(program, floats, rounded)
        # The packed weights give the notice for a disk that will not have it.
        with contextlib.suppress(OSError), entry.building(description) as (_, notes):
            notes.update(text=(text := json.dumps(measured)), hash=_hash(text))
    return measured


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))
