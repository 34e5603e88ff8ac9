"""A step's rows of the tables that are not held. They lie at a fixed address, so that a CUDA graph can read them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from abreast.backends.torch.device import stored_tensor
from abreast.core.step import Array
from abreast.weights.source import WeightSource, table_rows
from abreast.weights.view import Weight


class LookedUp:
    def __init__(self, source: WeightSource, device: torch.device, dtype: torch.dtype) -> None:
        self._source, self._device, self._dtype = source, device, dtype
        self.rows: dict[Weight, Tensor] = {}

    def allocate(self, tables: Iterable[Weight], tokens: int) -> None:
        """As zeros, since a graph's spare rows read them too."""
        self.rows = {it: torch.zeros(tokens, it.columns, dtype=self._dtype, device=self._device) for it in tables}

    def fill(self, tokens: Array) -> None:
        for table, place in self.rows.items():
            for first, rows in table_rows(self._source, table, tokens):
                place[first : first + len(rows)] = stored_tensor(rows)
