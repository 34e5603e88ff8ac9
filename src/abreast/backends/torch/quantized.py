"""A quantized matrix as tensors of codes and scales, and how plain torch widens its rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from abreast.weights.source import QUANTIZED, Grouping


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


def pair_codes(codes: Tensor, bits: int) -> None:
    """From the natural order to that of ``Quantized.paired``, by swapping the middle nibbles, then the middle bytes."""
    words = codes.view(torch.int32)
    for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
        if shift >= bits:
            differing = (words >> shift).bitwise_xor_(words).bitwise_and_(mask)
            words.bitwise_xor_(differing).bitwise_xor_(differing.bitwise_left_shift_(shift))
