"""What the torch backend takes of a device's memory. It needs no torch, so GPUs that are not there can be planned."""

from abreast.backends.base import Limits
from abreast.core.sizes import MIB, round_up
from abreast.core.step import PAGE
from abreast.program.buffers import assign_buffers
from abreast.program.ops import Attend, Embed, Gather
from abreast.program.program import Program
from abreast.program.stages import stages
from abreast.weights.source import QUANTIZED, WeightSource, reading_bytes
from abreast.weights.view import Weight

MOST_SCORES = 1 << 21
"""For one piece of plain attention, unless a single token's are more."""
MOST_KEYS = 4096
"""Gathered for one piece, unless a single sequence's are more."""
WIDENED = 1 << 22
"""Quantized weights that a plain matmul widens at a time."""
_BYTES_PER_LOGIT = 64
"""The logits, and the copies, sort order and running sums that plain sampling makes of them."""
_TEMPORARIES = 4
"""Float32 copies of its widest value that an op may make."""


class Sizes:
    library = 160 * MIB
    """What torch takes on its first calls: kernels, workspaces and the allocator's slack."""

    def __init__(self, program: Program, source: WeightSource, itemsize: int) -> None:
        self.program, self._source, self._itemsize = program, source, itemsize
        self.distinct = {source.identity(weight): weight for weight in program.weights()}
        self.weights = sum(map(self.of, self.distinct.values()))
        vectors = sum(self.of(weight) for weight in self.distinct.values() if not weight.is_matrix)
        crossing = (self.of(weight) for op in program.ops if not isinstance(op, Embed) for weight in op.weights)
        self.least = min(self.weights, vectors + 2 * max(crossing, default=0))
        """With every matrix on the host: room for one in use, and the next."""
        cache = program.cache
        self.page = 2 * cache.layers * PAGE * cache.heads * cache.head_dim * itemsize
        self.group = max((op.group for op in program.body if isinstance(op, Attend)), default=1)
        self.query_heads = max(1, self.group * cache.heads)
        quantized = [it for it in self.distinct.values() if source.dtype(it) in QUANTIZED]
        self._reading = max((reading_bytes(weight, source) for weight in self.distinct.values()), default=0)
        self._reading += max((16 * min(WIDENED, len(it.rows) * it.columns) for it in quantized), default=0)
        kept = [value for op in program.head[:1] for value in op.inputs]
        self._widths = [depth * width for depth, width in assign_buffers(stages(program.body), kept).shapes]

    def of(self, weight: Weight) -> int:
        dtype = self._source.dtype(weight)
        if dtype not in QUANTIZED:
            return len(weight.rows) * weight.columns * self._itemsize
        grouping = self._source.grouping(weight)
        group = grouping.size * QUANTIZED[dtype] // 8 + 4 * (1 + grouping.wide)
        return len(weight.rows) * grouping.count(weight.columns) * group + 8 * weight.columns * bool(grouping.order)

    def scratch(self, limits: Limits) -> int:
        """For the plain ops, which need the most."""
        cache, keys = self.program.cache, max(round_up(limits.context, PAGE), MOST_KEYS)
        return (
            self._step(limits, _BYTES_PER_LOGIT)
            + 4 * _TEMPORARIES * (2 * keys * cache.heads * cache.head_dim)
            + 4 * _TEMPORARIES * max(MOST_SCORES, self.query_heads * keys)
            + self._reading
            + self.library
        )

    def _step(self, limits: Limits, per_logit: int) -> int:
        """The values; the logits; and the pieces of the largest gather, their padding, and the value made of them."""
        parts = (self.program.body, limits.tokens), (self.program.head, limits.head_rows)
        gathers = [(op, rows * op.x.depth) for part, rows in parts for op in part if isinstance(op, Gather)]
        return (
            limits.tokens * (self._itemsize * sum(self._widths) + 4 * _TEMPORARIES * max(self._widths))
            + limits.head_rows * self.program.logits.width * per_logit
            + 3
            * max(
                (rows * sum(op.row_bytes(own, self._itemsize) for own in op.parts) for op, rows in gathers), default=0
            )
        )
