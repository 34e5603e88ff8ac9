"""Weights as tensors. Quantized ones stay small, and are widened a few rows at a time as they are used."""

import functools
import time
from collections.abc import Callable, Hashable, Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from abreast.backends.made_up_weights import RepeatedRows
from abreast.backends.torch import adapters
from abreast.backends.torch.device import stored_tensor
from abreast.backends.torch.footprint import WIDENED, TorchFootprint
from abreast.backends.torch.looked_up import LookedUp
from abreast.backends.torch.messages import Messages
from abreast.backends.torch.quantized import Quantized, pair_codes
from abreast.core.notices import progress
from abreast.core.sizes import MIB
from abreast.program.residence import choose_absent, tell_speed
from abreast.program.rope import Rotation
from abreast.weights.codes import code_bytes, header_bytes, header_fields
from abreast.weights.source import QUANTIZED, WeightSource
from abreast.weights.view import Weight

Multiply = Callable[[Tensor, Tensor | Quantized, Tensor | None], Tensor]


class TorchWeights:
    """Those that do not fit on a GPU stay in the host's memory, and are copied over each time that they are used."""

    messages: Messages

    def __init__(self, sizes: TorchFootprint, source: WeightSource, device: torch.device, dtype: torch.dtype) -> None:
        self._sizes, self._source, self.device, self.dtype = sizes, source, device, dtype
        self.absent: set[Hashable] = set()
        self.joined: dict[Weight, Tensor | Quantized] = {}
        """Weights that lie end to end as one matrix, under the first of them."""
        self.angles: dict[Rotation, tuple[Tensor, Tensor]] = {}
        """The cosines and sines of every position, for the rotations that need them."""
        self.constant = functools.cache(functools.partial(torch.tensor, dtype=torch.float32, device=device))
        self.looked_up = LookedUp(source, device, dtype)
        self.done = 0

    def load(self, resident: float, to_join: Iterable[tuple[Weight, ...]] = ()) -> None:
        """Weights are joined only if they have one form, and all stay on the device."""
        sizes, source = self._sizes, self._source
        self.adapters = adapters.allocate(sizes.program, self.device, self.dtype)
        if resident < 1 and (movable := sizes.weights - sizes.least_on_gpu):
            self.absent = choose_absent(sizes.program, source, sizes.of, int(resident * movable))
        places: dict[Hashable, Tensor | Quantized] = {}
        for parts in to_join:
            if len({source.form(it) for it in parts}) == 1 and self.absent.isdisjoint(map(source.identity, parts)):
                whole, start = self._blank(parts[0], sum(len(it.rows) for it in parts), False), 0
                self.joined[parts[0]] = whole
                for weight in parts:
                    places[source.identity(weight)] = whole[start : start + len(weight.rows)]
                    start += len(weight.rows)
        with progress("loading weights", sizes.weights, unit="B", unit_scale=True, delay=2, leave=False) as bar:
            for identity, weight in sizes.distinct.items():
                if identity not in places:
                    places[identity] = self._blank(weight, len(weight.rows), identity in self.absent)
                self._fill(weight, places[identity])
                self.done += sizes.of(weight)
                bar.update(sizes.of(weight))
        self._loaded = {weight: places[source.identity(weight)] for weight in sizes.program.weights()}
        if self.absent:
            absent = {identity: sizes.of(sizes.distinct[identity]) for identity in self.absent}
            tell_speed(sizes.program, source, absent, "in host memory", self._time())

    def __getitem__(self, weight: Weight) -> Tensor | Quantized:
        return self._loaded[weight]

    @staticmethod
    def multiply(x: Tensor, weight: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        weight = weight.to(x.device, non_blocking=True)
        if isinstance(weight, Tensor):
            return functional.linear(x, weight, bias)
        x, step = x if weight.order is None else x[:, weight.order], max(1, WIDENED // weight.columns)
        out = x.new_empty(len(x), len(weight.codes))
        for start in range(0, len(weight.codes), step):
            out[:, start : start + step] = functional.linear(x, weight.rows(slice(start, start + step)).to(x.dtype))
        return out if bias is None else out.add_(bias)

    def vector(self, weight: Weight) -> Tensor:
        vector = self._loaded[weight]
        assert isinstance(vector, Tensor)
        return vector

    def rows(self, weight: Weight, ids: Tensor) -> Tensor:
        """They are picked where the table is, so that it need not be copied to the device."""
        table = self._loaded[weight]
        if isinstance(table, Tensor):
            return table[ids.to(table.device)].to(self.device)
        return table.rows(ids.to(table.codes.device)).to(self.device, self.dtype)

    def _blank(self, like: Weight, rows: int, on_host: bool) -> Tensor | Quantized:
        # Not pinned: torch rounds pinned memory up to a power of two, which could double it.
        device, dtype = torch.device("cpu") if on_host else self.device, self._source.dtype(like)
        if dtype not in QUANTIZED:
            shape = (rows, like.columns) if like.is_matrix else (rows,)
            return torch.empty(
                shape, dtype=torch.float32 if like.precise and not like.is_matrix else self.dtype, device=device
            )
        grouping, order = self._source.grouping(like), self._source.order(like)
        kind, groups = QUANTIZED[dtype], grouping.count(like.columns)
        codes = torch.empty(rows, groups * grouping.size * kind.bits // 8, dtype=torch.uint8, device=device)
        words = torch.empty(rows, groups, header_bytes(kind, grouping), dtype=torch.uint8, device=device)
        words = words.view(torch.int32) if kind.scales == "word" else words
        table = torch.from_numpy(kind.levels).to(device) if kind.table else None
        indices = None if order is None else torch.from_numpy(order).to(self.device)
        return Quantized(dtype, grouping, like.columns, codes, words, indices, table)

    def _fill(self, weight: Weight, place: Tensor | Quantized) -> None:
        filled = self._source.rows if isinstance(self._source, RepeatedRows) else len(weight.rows)
        for block in self._source.blocks(weight.part(0, filled)):
            rows, values = slice(block.row, block.row + len(block.values)), block.values
            if isinstance(place, Quantized):
                kind = QUANTIZED[place.dtype]
                fields = [it.view(np.uint8) for it in header_fields(block, kind, place.grouping)]
                place.codes[rows] = torch.from_numpy(code_bytes(block, kind, place.grouping))
                if place.paired:
                    pair_codes(place.codes[rows], kind.bits)
                place.words.view(torch.uint8)[rows] = torch.from_numpy(np.concatenate(fields, -1))
            else:
                place.view(len(place), -1)[rows, block.column : block.column + values.shape[1]] = stored_tensor(values)
        while rest := min(filled, max(0, len(weight.rows) - filled)):
            for tensor in (place.codes, place.words) if isinstance(place, Quantized) else (place,):
                tensor[filled : filled + rest] = tensor[:rest]
            filled += rest

    def _time(self) -> float:
        """Bytes a second, from the host to the device."""
        sample = torch.ones(min(self._sizes.least_on_gpu, 64 * MIB), dtype=torch.uint8)
        for _ in range(2):
            began = time.perf_counter()
            sample.to(self.device, copy=True)[-1].item()
        return len(sample) / (time.perf_counter() - began)
