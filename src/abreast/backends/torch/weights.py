"""Weights as tensors. Quantized ones stay small, and are widened a few rows at a time as they are used."""

import functools
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from abreast.backends.self_test import MadeUpWeights
from abreast.backends.torch import adapters
from abreast.backends.torch.footprint import WIDENED, TorchFootprint
from abreast.backends.torch.looked_up import LookedUp
from abreast.backends.torch.messages import Messages
from abreast.core.notices import progress
from abreast.core.sizes import MIB
from abreast.program.residence import choose_absent, tell_speed
from abreast.program.rope import Rotation
from abreast.weights.codes import code_bytes, header_bytes, header_fields
from abreast.weights.source import QUANTIZED, Grouping, WeightSource
from abreast.weights.view import Weight


@dataclass(frozen=True)
class Quantized:
    dtype: str
    grouping: Grouping
    columns: int
    codes: Tensor
    words: Tensor
    """By outputs and groups: what ``header_fields`` gives, in bytes unless those are words."""
    order: Tensor | None
    table: Tensor | None = None

    @property
    def paired(self) -> bool:
        """Each 32-bit word of codes has its even inputs in the low half, and its odd ones in the high half.

        One shift and one mask then give a kernel two neighbours, each where a 16-bit float has its last digits.
        """
        return QUANTIZED[self.dtype].scales == "word"

    def to(self, device: torch.device, non_blocking: bool = False) -> "Quantized":
        codes, words = (each.to(device, non_blocking=non_blocking) for each in (self.codes, self.words))
        return replace(self, codes=codes, words=words, table=None if self.table is None else self.table.to(device))

    def __getitem__(self, rows: slice) -> "Quantized":
        return replace(self, codes=self.codes[rows], words=self.words[rows])

    def rows(self, which: Tensor | slice) -> Tensor:
        """In float32, with the columns in their stored order."""
        kind, words = QUANTIZED[self.dtype], self.words[which]
        values = self._levels(self.codes[which]).view(*words.shape[:2], -1, kind.step or self.grouping.size)
        if kind.scales == "word":
            scales = (words[..., :1] if self.grouping.wide else words & -256).contiguous().view(torch.float32)
            values.sub_((words[..., -1:, None] & 255) * self.grouping.zero_step).mul_(scales[..., None])
        elif kind.scales == "exponent":
            values.mul_((words.int() << 23).view(torch.float32)[..., None] * kind.unit)
        else:
            count = 4 if kind.minima else 2
            scales, rest = words[..., :count].contiguous().view(torch.float16).float(), words[..., count:]
            if kind.shares_a_byte:
                rest = torch.cat((rest & 15, rest >> 4), -1)
            factors = (
                scales[..., None] * torch.unflatten(rest.view(torch.int8), 2, (count // 2, -1))
                if kind.step
                else scales[..., None]
            )
            values.mul_(factors[:, :, 0, :, None] * kind.unit)
            if kind.minima:
                values.sub_(factors[:, :, 1, :, None])
        return values.flatten(1)[:, : self.columns]

    def _levels(self, held: Tensor) -> Tensor:
        kind = QUANTIZED[self.dtype]
        if self.paired:
            halves = torch.unflatten(held, 1, (-1, 2, 2)).transpose(2, 3)
            held = (torch.stack((halves & 15, halves >> 4), 3) if kind.bits == 4 else halves).flatten(1)
        if kind.floating:  # with its sign in place and the rest one bit lower, it is the float16 of 1/256 of it
            return (held.view(torch.int8).short() << 7 & ~0x4000).view(torch.float16).float() * 256
        if self.paired:
            return held.float()
        parts = torch.split(held, [held.shape[1] * width // kind.bits for width in kind.planes], 1)
        codes, *high = (
            torch.stack([part >> shift & (1 << width) - 1 for shift in range(0, 8, width)], -1).flatten(1)
            for part, width in zip(parts, kind.planes, strict=True)
        )
        codes = codes | high[0] << kind.planes[0] if high else codes
        if self.table is not None:
            return self.table.index_select(0, codes.flatten().int()).view(codes.shape)
        return codes.float().sub_(kind.middle) if kind.middle else codes.float()


def _pair(codes: Tensor, bits: int) -> None:
    """From the natural order to that of ``Quantized.paired``, by swapping the middle nibbles, then the middle bytes."""
    words = codes.view(torch.int32)
    for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
        if shift >= bits:
            differing = (words >> shift).bitwise_xor_(words).bitwise_and_(mask)
            words.bitwise_xor_(differing).bitwise_xor_(differing.bitwise_left_shift_(shift))


Multiply = Callable[[Tensor, Tensor | Quantized, Tensor | None], Tensor]


class RepeatedRows(MadeUpWeights):
    """Only the first rows of a matrix are made on the host. The device repeats them, which is far quicker."""

    rows = 127  # a prime, so that tiles differ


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
                    _pair(place.codes[rows], kind.bits)
                place.words.view(torch.uint8)[rows] = torch.from_numpy(np.concatenate(fields, -1))
            else:
                part = torch.from_numpy(values.view(np.int16) if values.dtype == np.uint16 else values)
                part = part.view(torch.bfloat16) if part.dtype == torch.int16 else part
                place.view(len(place), -1)[rows, block.column : block.column + part.shape[1]] = part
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
