"""Random weights in any format. Those of 8B parameters are on the GPU within seconds, since it repeats their rows."""

import zlib

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from abreast.backends.made_up_weights import RepeatedRows
from abreast.weights.source import QUANTIZED, Grouping, from_float32, to_float32

_POOL = 100_003
_NORMAL = np.random.default_rng(0).standard_normal(_POOL, np.float32)
GROUPINGS = {"i4": Grouping(128), "i8": Grouping(64, wide=True), "f8": Grouping(128, wide=True)}
"""As in AWQ and GPTQ, in compressed-tensors, and in FP8 blocks."""


class RandomWeights(RepeatedRows):
    """``form_of`` gives a matrix's key of QUANTIZED, or None. Floats are exact in bfloat16."""

    rows = 257  # a prime, and more than a router has

    def __init__(self, form_of, query_gain=1.0):
        self._form_of, self._query_gain = form_of, query_gain

    def dtype(self, weight):
        return (weight.is_matrix and self._form_of(weight)) or ("f32" if weight.precise else "bf16")

    def grouping(self, weight):
        return GROUPINGS.get(dtype := self.dtype(weight)) or Grouping(QUANTIZED[dtype].group)

    def unrounded(self):
        return self

    def values(self, weight):
        """A product has about the size of its inputs. A table's values are about 1, and so are gains."""
        if self.dtype(weight) in QUANTIZED:
            return super().values(weight)
        salt = zlib.crc32(weight.name.encode()) + 977 * (weight.expert or 0) + weight.pattern[0]
        windows = sliding_window_view(np.resize(_NORMAL, _POOL + weight.columns), weight.columns)
        values = windows[(salt + 7919 * np.array(weight.rows)) % _POOL]
        if not weight.is_matrix:
            values = values / 8 + np.float32(weight.plus + weight.name.endswith((".weight", "scale", "scalar")))
            values *= np.float32(self._query_gain if weight.name.endswith("q_norm.weight") else 1)
        elif not weight.name.startswith("input"):
            values = values * np.float32(weight.columns**-0.5)
        return to_float32(from_float32(values, "bf16"))

    def blocks(self, weight):
        """Each group and step gets numbers of its own, so that a kernel which reads another's is seen."""
        rng = np.random.default_rng([zlib.crc32(weight.name.encode()), weight.expert or 0])
        for block in super().blocks(weight):
            if block.scales is not None:
                kind, factors = QUANTIZED[self.dtype(weight)], np.float32(2) ** rng.integers(-1, 1, block.scales.shape)
                changed = {"scales": block.scales * factors, "minima": block.minima * factors if kind.minima else None}
                changed = {name: it.astype(np.float32) for name, it in changed.items() if it is not None}
                for name in () if kind.floating else ("zeros", "multipliers"):
                    if (numbers := getattr(block, name)) is not None:
                        changed[name] = numbers + rng.integers(-1, 2, numbers.shape).astype(numbers.dtype)
                block = block._replace(**changed)
            yield block
