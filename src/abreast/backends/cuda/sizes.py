"""What a run on a GPU takes beyond the plain ops. Like the rest of the plan, it needs no torch."""

from dataclasses import replace

from abreast.backends.base import Limits
from abreast.backends.cuda.abi import BLOCK, DRAW, RESULT_WORDS
from abreast.backends.cuda.fusion import fuse
from abreast.backends.torch.sizes import Sizes
from abreast.core.sizes import MIB, ceil_div
from abreast.core.step import EDIT, PAGE, SAMPLER_BYTES
from abreast.program.ops import Gather
from abreast.program.program import Program
from abreast.weights.source import WeightSource

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_ROUNDING = 2 * MIB
"""torch's allocator rounds each large block up to a multiple of this."""
_GRAPH_BYTES_PER_OP = 32 << 10
_GRAPH_BYTES_PER_LOGIT = 16
_SPLIT_BYTES = 64 * MIB
"""The partial sums of a split matmul or attention, which is split only as long as it is small."""
_NCCL_BYTES = 512 * MIB


def buckets(limits: Limits) -> list[int]:
    """The batches that have a graph. The largest holds all seats, if they are not too many."""
    most = min(limits.seats, limits.tokens, _BUCKETS[-1])
    return [*(rows for rows in _BUCKETS if rows < most), most]


class GpuSizes(Sizes):
    library = 512 * MIB

    def __init__(self, program: Program, source: WeightSource, itemsize: int, graphs: bool) -> None:
        super().__init__(program, source, itemsize)
        self._graphs = graphs
        slabs = ([it for op in stage for it in op.weights] for stage in fuse(program.ops, source))
        self._rounding = _ROUNDING * sum(sum(map(self.of, slab)) > MIB for slab in slabs)

    def feed(self, limits: Limits) -> int:
        """The scheduler bounds masks and biases. A sequence's penalties name each token of its history once."""
        seats, vocabulary = min(limits.seats, limits.tokens) + 1, self.program.vocabulary
        return (
            limits.tokens * (3 * 4 + DRAW.itemsize + BLOCK.itemsize * ceil_div(self.group, 16))
            + seats * (4 * ceil_div(limits.context, PAGE) + EDIT.itemsize * min(limits.context, vocabulary))
            + SAMPLER_BYTES
            + 2 * EDIT.itemsize * vocabulary
            + 1024
        )

    def scratch(self, limits: Limits) -> int:
        ops, sizes = self.program.ops, buckets(limits)
        size = super().scratch(limits) + self.feed(limits) + 4 * RESULT_WORDS * limits.tokens + _SPLIT_BYTES
        size += self._rounding
        size += _NCCL_BYTES * any(isinstance(op, Gather) for op in ops)
        if self._graphs:  # they share one pool, which no other step can use
            largest = replace(limits, tokens=sizes[-1], head_rows=min(limits.head_rows, sizes[-1]))
            size += self._step(largest, _GRAPH_BYTES_PER_LOGIT) + _SPLIT_BYTES
            size += len(sizes) * len(ops) * _GRAPH_BYTES_PER_OP
        return size
