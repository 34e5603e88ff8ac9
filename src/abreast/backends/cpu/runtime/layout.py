"""The memory that a program takes: its weights, the buffers that a step works in, and the KV cache."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu import abi
from abreast.backends.cpu.balance.rescale import Rescale
from abreast.backends.cpu.memory import allocate, allocated_size, row_floats
from abreast.backends.cpu.page_sizes import page_bytes
from abreast.backends.cpu.quantize_rows import QuantizeRows
from abreast.backends.cpu.registry import entry
from abreast.backends.cpu.runtime.exchange import side_bytes
from abreast.backends.cpu.weights.adapters import AdapterSlots
from abreast.backends.cpu.weights.packed import PackedWeights
from abreast.core.sizes import round_up
from abreast.core.step import Array
from abreast.program.buffers import parts
from abreast.program.op import Paged, Routing
from abreast.program.program import Program

SCRATCH = "scratch"


class Layout:
    """The ``Footprint`` of the CPU. Only the two methods that say so allocate."""

    def __init__(self, program: Program, weights: PackedWeights, threads: int, gather_copies: int) -> None:
        self._program, self._threads, self._gather_copies = program, threads, gather_copies
        self.body, self.head = parts(program)
        self.slots = AdapterSlots(program)
        self.weights, self.least, self.adapters = weights.size, weights.least, self.slots.size
        self._layers: defaultdict[tuple[int, int], list[Paged]] = defaultdict(list)
        """By their group, and the bytes of a page."""
        pages = [0] * len(program.windows)
        for cache in program.caches:
            group, size = program.group(cache), page_bytes(cache)
            self._layers[group, size].append(cache)
            pages[group] += size
        self.pages = tuple(pages)
        orders = sum(4 * op.x.width * len(op.ordered_like) for op in program.ops if isinstance(op, QuantizeRows))
        factors = sum(4 * row_floats(op.x.width) * len(op.shifts) for op in program.ops if isinstance(op, Rescale))
        self._fixed_bytes = weights.loading_bytes + orders + factors
        self._scratch_floats = max(program.logits.width, *(entry(op).scratch(op) for op in program.ops))
        self._with_buffers = [op for op in program.ops if entry(op).buffers(op, Limits(1, 1, 1, ()), threads)]

    def _shapes(self, limits: Limits) -> dict[Hashable, tuple[int, int]]:
        shapes: dict[Hashable, tuple[int, int]] = {}
        for index, (part, tokens) in enumerate(((self.body, limits.tokens), (self.head, limits.head_rows))):
            for buffer, value in enumerate(part.shapes):
                rows, routing = tokens * value.depth, isinstance(value, Routing)
                shapes[index, buffer] = (len(abi.ROUTING.names), rows + value.width) if routing else (rows, value.width)
        for op in self._with_buffers:
            for key, (rows, floats) in entry(op).buffers(op, limits, self._threads).items():
                before = shapes.get(key, (0, 0))
                shapes[key] = max(rows, before[0]), max(floats, before[1])
        shapes = {key: (rows, row_floats(floats)) for key, (rows, floats) in shapes.items()}
        return shapes | {SCRATCH: (self._threads, round_up(row_floats(self._scratch_floats), abi.LINE))}

    def scratch(self, limits: Limits) -> int:
        buffers = allocated_size(sum(4 * rows * floats for rows, floats in self._shapes(limits).values()))
        buffers += sum(allocated_size(4 * limits.tokens * width) for width in self._program.message_widths if width)
        return buffers + self._fixed_bytes + self._gather_copies * side_bytes(self._program, limits)

    def allocate_buffers(self, limits: Limits) -> dict[Hashable, Array]:
        shapes = self._shapes(limits)
        ends = np.cumsum([rows * floats for rows, floats in shapes.values()])
        pieces = np.split(allocate(4 * int(ends[-1])).view(np.float32), ends)
        buffers = {key: piece.reshape(shape) for (key, shape), piece in zip(shapes.items(), pieces, strict=False)}
        for index, part in enumerate((self.body, self.head)):
            buffers.update({value: buffers[index, it][:, column:] for value, (it, column) in part.places.items()})
        for state in self._program.recurrent:
            buffers[state] = allocate(4 * limits.states * state.heads * state.size).view(np.float32)
            buffers[state] = buffers[state].reshape(limits.states, -1)
        return buffers | self.slots.allocate()

    def allocate_cache(self, limits: Limits) -> list[tuple[int, list[Paged], Array]]:
        """For the layers of a group whose pages are alike: the group, those layers, and layers by pages by bytes."""
        return [
            (group, layers, allocate(len(layers) * limits.pages[group] * size).reshape(len(layers), -1, size))
            for (group, size), layers in self._layers.items()
        ]
