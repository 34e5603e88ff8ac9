"""Weights as tensors. Quantized ones stay small, and are widened a few rows at a time as they are used."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from abreast.core.notices import progress
from abreast.core.sizes import MIB
from abreast.core.weights import QUANTIZED, Grouping, Weight, WeightSource, code_bytes, group_words, reading_bytes
from abreast.program.ops import Embed, Program
from abreast.program.residence import choose_absent, tell_speed

_WIDENED = 1 << 22
"""Weights at a time."""


@dataclass(frozen=True)
class Quantized:
    dtype: str
    grouping: Grouping
    columns: int
    codes: Tensor
    words: Tensor
    order: Tensor | None

    def to(self, device: torch.device, non_blocking: bool = False) -> "Quantized":
        codes, words = (each.to(device, non_blocking=non_blocking) for each in (self.codes, self.words))
        return replace(self, codes=codes, words=words)

    def rows(self, which: Tensor | slice) -> Tensor:
        """In float32, with the columns in their stored order."""
        codes, words = self.codes[which], self.words[which]
        scales = (words[..., :1] if self.grouping.wide else words & -256).contiguous().view(torch.float32)
        if self.dtype == "f8":  # with its sign in place and the rest one bit lower, it is the float16 of 1/256 of it
            values = (codes.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16).float() * 256
        else:
            values = (torch.stack((codes & 15, codes >> 4), -1) if self.dtype == "i4" else codes).float()
        values = values.view(*words.shape[:2], -1).sub_((words[..., -1:] & 255) * self.grouping.zero_step).mul_(scales)
        return values.flatten(1)[:, : self.columns]


def linear(x: Tensor, weight: Tensor | Quantized, bias: Tensor | None = None) -> Tensor:
    weight = weight.to(x.device, non_blocking=True)
    if isinstance(weight, Tensor):
        return functional.linear(x, weight, bias)
    x, step = x if weight.order is None else x[:, weight.order], max(1, _WIDENED // weight.columns)
    out = x.new_empty(len(x), len(weight.codes))
    for start in range(0, len(weight.codes), step):
        out[:, start : start + step] = functional.linear(x, weight.rows(slice(start, start + step)).to(x.dtype))
    return out if bias is None else out.add_(bias)


class TorchWeights:
    """Those that do not fit on a card stay in the host's memory, and cross over each time that they are used."""

    def __init__(self, program: Program, source: WeightSource, device: torch.device, dtype: torch.dtype) -> None:
        self._program, self._source, self.device, self._dtype = program, source, device, dtype
        self._distinct = {source.identity(weight): weight for weight in program.weights()}
        self.size = sum(map(self._bytes, self._distinct.values()))
        vectors = sum(self._bytes(weight) for weight in self._distinct.values() if len(weight.shape) == 1)
        crossing = (self._bytes(weight) for op in program.ops if not isinstance(op, Embed) for weight in op.weights)
        self.least = min(self.size, vectors + 2 * max(crossing, default=0))
        """With every matrix on the host: room for one in use, and the next."""
        quantized = [it for it in self._distinct.values() if source.dtype(it) in QUANTIZED]
        self.scratch_bytes = max(reading_bytes(weight, source) for weight in self._distinct.values())
        self.scratch_bytes += max((16 * min(_WIDENED, len(it.rows) * it.columns) for it in quantized), default=0)
        self.absent: set[Hashable] = set()
        self.done = 0

    def _bytes(self, weight: Weight) -> int:
        dtype = self._source.dtype(weight)
        if dtype not in QUANTIZED:
            return len(weight.rows) * weight.columns * self._dtype.itemsize
        grouping = self._source.grouping(weight)
        group = grouping.size * QUANTIZED[dtype] // 8 + 4 * (1 + grouping.wide)
        return len(weight.rows) * grouping.count(weight.columns) * group + 8 * weight.columns * bool(grouping.order)

    def load(self, resident: float) -> None:
        if resident < 1 and self.least < self.size:
            self.absent = choose_absent(
                self._program, self._source, self._bytes, int(resident * (self.size - self.least))
            )
        loaded: dict[Hashable, Tensor | Quantized] = {}
        with progress("loading weights", self.size, unit="B", unit_scale=True, delay=2, leave=False) as bar:
            for identity, weight in self._distinct.items():
                read = self._read_quantized if self._source.dtype(weight) in QUANTIZED else self._read
                loaded[identity] = read(weight, identity in self.absent)
                self.done += self._bytes(weight)
                bar.update(self._bytes(weight))
        self._loaded = {weight: loaded[self._source.identity(weight)] for weight in self._program.weights()}
        if self.absent:
            sizes = {identity: self._bytes(self._distinct[identity]) for identity in self.absent}
            tell_speed(self._program, self._source, sizes, "in host memory", self._time())

    def __getitem__(self, weight: Weight) -> Tensor | Quantized:
        return self._loaded[weight]

    def vector(self, weight: Weight) -> Tensor:
        vector = self._loaded[weight]
        assert isinstance(vector, Tensor)
        return vector

    def rows(self, weight: Weight, ids: Tensor) -> Tensor:
        """They are picked where the table is, so that it need not cross."""
        table = self._loaded[weight]
        if isinstance(table, Tensor):
            return table[ids.to(table.device)].to(self.device)
        return table.rows(ids.to(table.codes.device)).to(self.device, self._dtype)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype, on_host: bool) -> Tensor:
        # Not pinned: torch rounds pinned memory up to a power of two, which could double it.
        return torch.empty(shape, dtype=dtype, device="cpu" if on_host else self.device)

    def _read(self, weight: Weight, on_host: bool) -> Tensor:
        matrix = self._empty((len(weight.rows), weight.columns), self._dtype, on_host)
        for row, column, values, *_ in self._source.blocks(weight):
            block = torch.from_numpy(values.view(np.int16) if values.dtype == np.uint16 else values)
            block = block.view(torch.bfloat16) if block.dtype == torch.int16 else block
            matrix[row : row + len(block), column : column + block.shape[1]] = block
        return matrix[:, 0] if len(weight.shape) == 1 else matrix

    def _read_quantized(self, weight: Weight, on_host: bool) -> Quantized:
        dtype, grouping, order = self._source.dtype(weight), self._source.grouping(weight), self._source.order(weight)
        rows, groups = len(weight.rows), grouping.count(weight.columns)
        codes = self._empty((rows, groups * grouping.size * QUANTIZED[dtype] // 8), torch.uint8, on_host)
        words = self._empty((rows, groups, 1 + grouping.wide), torch.int32, on_host)
        for block in self._source.blocks(weight):
            own = slice(block.row, block.row + len(block.values))
            codes[own] = torch.from_numpy(code_bytes(block, grouping, dtype))
            words[own] = torch.from_numpy(group_words(block, grouping).view(np.int32))
        indices = None if order is None else torch.from_numpy(order).to(self.device)
        return Quantized(dtype, grouping, weight.columns, codes, words, indices)

    def _time(self) -> float:
        """Bytes a second, from the host to the device."""
        sample = torch.ones(min(self.least, 64 * MIB), dtype=torch.uint8)
        for _ in range(2):
            began = time.perf_counter()
            sample.to(self.device, copy=True)[-1].item()
        return len(sample) / (time.perf_counter() - began)
