"""The op by which LoRA adapters change a linear layer (Hu et al., 2021)."""

from dataclasses import dataclass

import numpy as np

from abreast.core.step import Array
from abreast.program.op import Access, Axis, Op, Operands, Split, Value
from abreast.weights.view import Weight


@dataclass(frozen=True)
class AdaptedLayer:
    """A layer's room for the factors of ``slots`` adapters. They are no ``weights``, since they change as it runs."""

    weight: Weight
    """The base's matrix, whose rows and inputs the factors follow."""
    slots: int
    rank: int
    """The highest that fits."""
    precise: bool
    """The factors stay in float32."""

    @property
    def packing_bytes(self) -> int:
        """The most that loading one adapter's factors takes for a moment."""
        return 16 * self.rank * sum(self.weight.layout)

    def __str__(self) -> str:
        return f"{self.slots} adapters of {self.weight.name}"


@dataclass(frozen=True)
class LowRank(Op, axis=Axis.ADAPTERS, split=Split.NONE, access=Access.NONE):
    """``y + scale * up @ (down @ x)``, with the factors of each token's own adapter. It works in place on ``y``.

    The row of a token without an adapter is not touched.
    """

    out: Value
    y: Value
    x: Value
    layer: AdaptedLayer

    def evaluate(self, given: Operands) -> Array:
        out = np.array(given[self.y])
        for slot, factors in enumerate(given[self.layer], 1):
            (down, up), own = factors.of(self.layer.weight), given["adapters"] == slot
            out[own] += factors.scale * np.einsum("tr,or->to", np.einsum("ti,ri->tr", given[self.x][own], down), up)
        return out
