"""What the torch backend takes of a device's memory. It needs no torch, so GPUs that are not there can be planned."""

from collections.abc import Callable

from abreast.backends.base import Limits
from abreast.backends.torch.ops import REGISTRY, check_op
from abreast.core.errors import ConfigError
from abreast.core.sizes import MIB
from abreast.core.step import PAGE
from abreast.program.buffers import parts
from abreast.program.op import Op, Paged, Split
from abreast.program.ops import Attend
from abreast.program.program import Program
from abreast.program.rope import Rotation
from abreast.weights.codes import group_bytes
from abreast.weights.source import QUANTIZED, WeightSource, reading_bytes
from abreast.weights.view import Weight

WIDENED = 1 << 22
"""Quantized weights that a plain matmul widens at a time."""
_BYTES_PER_LOGIT = 64
"""The logits, and the copies, sort order and running sums that plain sampling makes of them."""
_TEMPORARIES = 4
"""Float32 copies of the widest value that any op may make."""
_LIBRARY_BYTES = 160 * MIB
"""What torch takes on its first calls: kernels, workspaces and the allocator's slack."""


def check_dtype(program: Program, dtype: str) -> None:
    if dtype == "float16" and program.overflows_float16:
        raise ConfigError(
            "This model's activations are known to pass 65504, where float16 ends. Leave out dtype, or use "
            "dtype='bfloat16' or 'float32'."
        )


def cache_layers(program: Program) -> list[Paged]:
    """Each has a tensor. The scales of an int8 layer have their own."""
    return [*program.caches, *(cache.scales for cache in program.caches if cache.dtype == "int8")]


def bias_rotations(program: Program) -> set[Rotation]:
    """Those whose angles are kept for every position, since attention turns a bias of the keys by them."""
    return {op.rotation for op in program.body if isinstance(op, Attend) and op.rotation}


class TorchFootprint:
    def __init__(self, program: Program, source: WeightSource, itemsize: int) -> None:
        for op in program.ops:
            check_op(op)
        if program.kv_cache_dtype == "float32" and itemsize < 4:
            raise ConfigError(
                "kv_cache_dtype='float32' would keep no more digits here, since the torch backend makes keys and "
                "values in 16 bits. Use dtype='float32', or leave out kv_cache_dtype."
            )
        self.program, self._source, self._itemsize = program, source, itemsize
        self.distinct = {source.identity(weight): weight for weight in program.weights()}
        self.weights = self.least = sum(map(self.of, self.distinct.values()))
        vectors = sum(self.of(weight) for weight in self.distinct.values() if not weight.is_matrix)
        crossing = (self.of(weight) for op in program.ops if op.split is not Split.IDS for weight in op.weights)
        self.least_on_gpu = min(self.weights, vectors + 2 * max(crossing, default=0))
        """With every matrix on the host: room for one in use, and the next."""
        groups = ([it for it in cache_layers(program) if it.window == window] for window in program.windows)
        sizes = {"auto": itemsize, "int8": 1, "float32": 4}
        self.pages = tuple(
            PAGE * sum(it.parts * it.heads * it.head_dim * sizes[it.dtype] for it in own) for own in groups
        )
        quantized = [it for it in self.distinct.values() if source.dtype(it) in QUANTIZED]
        self._reading = max((reading_bytes(weight, source) for weight in self.distinct.values()), default=0)
        self._reading += max((16 * min(WIDENED, len(it.rows) * it.columns) for it in quantized), default=0)
        self._widths = [value.depth * value.width for value in parts(program)[0].shapes]
        layers = {op.layer for op in program.low_rank}
        self.adapters = itemsize * sum(it.slots * it.rank * (len(it.weight.rows) + it.weight.columns) for it in layers)
        self.adapters += max((layer.packing_bytes for layer in layers), default=0)

    def of(self, weight: Weight) -> int:
        dtype = self._source.dtype(weight)
        if dtype not in QUANTIZED:
            return (
                len(weight.rows) * weight.columns * (4 if weight.precise and not weight.is_matrix else self._itemsize)
            )
        grouping = self._source.grouping(weight)
        group = group_bytes(QUANTIZED[dtype], grouping)
        return len(weight.rows) * grouping.count(weight.columns) * group + (8 * weight.columns if grouping.order else 0)

    def scratch(self, limits: Limits) -> int:
        angles = 3 * 4 * limits.context * sum(it.width for it in bias_rotations(self.program))  # while they are made
        return self.step(limits, _BYTES_PER_LOGIT) + angles + self._reading + _LIBRARY_BYTES

    def step(self, limits: Limits, per_logit: int, counted: Callable[[Op], bool] = lambda op: True) -> int:
        """The values, the logits, and the largest scratch of each kind of op that is ``counted``."""
        largest: dict[type[Op], int] = {}
        for part, rows in (self.program.body, limits.tokens), (self.program.head, limits.head_rows):
            for op in filter(counted, part):
                if scratch := REGISTRY[type(op)][1]:
                    size = scratch(op, rows * op.depth, limits.context, self._itemsize)
                    largest[type(op)] = max(size, largest.get(type(op), 0))
        values = limits.tokens * (self._itemsize * sum(self._widths) + 4 * _TEMPORARIES * max(self._widths))
        return values + limits.head_rows * self.program.logits.width * per_logit + sum(largest.values())
