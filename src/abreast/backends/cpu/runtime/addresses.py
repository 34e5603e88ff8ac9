"""Where everything that an op reads or writes lies in memory, as fields for its record."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from abreast.backends.cpu import abi
from abreast.backends.cpu.forms import FORMS, rounding_for
from abreast.backends.cpu.memory import address
from abreast.backends.cpu.weights import packing
from abreast.backends.cpu.weights.packed import PackedWeights
from abreast.core.sizes import MIB
from abreast.core.step import Array
from abreast.program.op import Paged, Routing
from abreast.program.program import Program
from abreast.weights.source import STORAGE, Grouping, WeightSource
from abreast.weights.view import Weight

_CACHE_A_THREAD = 32 * MIB
"""The most of the last level that a thread may have to itself."""


@dataclass(frozen=True)
class Addresses:
    program: Program
    source: WeightSource
    kernels: Mapping[str, int]
    threads: int
    weights: PackedWeights
    buffers: Mapping[Hashable, Array]
    """By value, by recurrent state (a row for each slot), or by the key that an op gave."""
    cache: Mapping[Paged, Array]
    """Each layer's pages, as bytes."""
    _kept: list[Array] = field(default_factory=list)

    def rows(self, **buffers: Hashable) -> dict[str, int]:
        """Under each keyword a buffer's address, and under that name plus ``_row`` its stride."""
        fields = {name: address(self.buffers[key]) for name, key in buffers.items()}
        return fields | {f"{name}_row": self.buffers[key].strides[0] for name, key in buffers.items()}

    def routing(self, routing: Routing) -> dict[str, int]:
        return dict(zip(abi.ROUTING.names, map(address, self.buffers[routing]), strict=True))

    def keep(self, array: Array) -> int:
        self._kept.append(array)
        return address(array)

    def packed(self, weight: Weight) -> dict[str, Any]:
        source, dtype, panel = self.source, self.source.dtype(weight), packing.panel_bytes(weight, self.source)
        grouping = Grouping(weight.columns) if dtype in STORAGE else source.grouping(weight)
        groups = grouping.count(weight.columns)
        return {
            **{"weight": self.weights.address(weight), "panel": panel, "half": packing.units_of(weight) * panel},
            **{"depth": weight.columns, "group": grouping.size, "groups": groups},
            "codes": 0 if dtype in STORAGE else rounding_for(dtype, grouping.size).codes_start(weight.columns),
            "header_bytes": 0 if dtype in STORAGE else packing.header_bytes(weight, source),
            "word_bytes": packing.word_bytes(weight, source) if dtype in FORMS else 0,
            "passing": self.weights.size > _CACHE_A_THREAD * self.threads,
            "zero_step": grouping.zero_step,
        }
