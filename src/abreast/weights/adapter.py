"""How a backend reads a LoRA adapter: as two thin matrices for each layer that it changes."""

from collections.abc import Mapping
from typing import NamedTuple

from abreast.core.step import Array
from abreast.weights.source import to_float32
from abreast.weights.view import Weight

NO_ADAPTER = 0
"""In place of a slot, for a token of the base model. Slots count from 1."""


class Factors(NamedTuple):
    """``scale * up @ down`` is added to a layer's matrix. Both are in one of the ``STORAGE`` types."""

    down: Array
    """PEFT's A: rank by inputs."""
    up: Array
    """PEFT's B: outputs by rank."""
    scale: float

    def of(self, view: Weight) -> tuple[Array, Array]:
        """In float32, for the rows and the inputs that a view takes of the layer."""
        span, own = view.stored_rows()
        down = self.down[:, view.inputs.start : view.inputs.stop]
        return to_float32(down), to_float32(self.up[span.start : span.stop][own])


Layers = Mapping[str, Factors | None]
"""By the name of the layer's weight. None for a layer that the adapter leaves alone."""
