"""A step on the GPU. All of it crosses in one transfer, into one buffer that never moves."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from abreast.backends.cuda.abi import BLOCK, DRAW, Tiling
from abreast.core.sizes import round_up
from abreast.core.step import EDIT, NO_LOGPROBS, NO_MASK, Array, Step

_ALIGNMENT = 4
"""Words. Triton compiles anew for a pointer that is not a multiple of 16 bytes."""


@dataclass(frozen=True)
class Fed:
    """Views of the buffer. With the same padding they are the same views, so a graph can be replayed on any step."""

    words: Tensor
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    blocks: Tensor
    draws: Tensor
    decoding: bool
    """Each sequence has one token."""


class Feed:
    def __init__(self, size: int, device: torch.device, group: int, tiling: Tiling) -> None:
        self._words = torch.zeros(size // 4, dtype=torch.int32, device=device)
        self._group, self._tiling = group, tiling

    @torch.inference_mode()
    def send(self, step: Step, padded: int = 0) -> Fed:
        """``padded`` is the rows of a decoding step's bucket. Spare rows hold token 0, in the null page."""
        decoding = len(step.tokens) == len(step.tables)
        rows, picks = max(padded, len(step.tokens)), max(padded, len(step.picks))
        counts = np.ones(rows, np.int32) if decoding else step.starts[1:] - step.starts[:-1]
        tile = self._tiling.query_tile(decoding)
        tiles = -(-counts * self._group // tile)
        shapes: list[tuple[int, ...]] = [(rows,)] * 3
        shapes += [(int(tiles.sum()), BLOCK.itemsize // 4), (picks, DRAW.itemsize // 4)]
        tails = step.tables, np.zeros(1, np.int32), step.edits.view(np.int32), step.masks

        starts = [0]
        for size in (*map(math.prod, shapes), *(tail.size for tail in tails)):
            starts.append(starts[-1] + round_up(size, _ALIGNMENT))
        words = np.zeros(starts[-1], np.int32)
        tables_at, null_at, edits_at, masks_at = starts[len(shapes) : -1]

        owners = np.repeat(np.arange(len(counts)), tiles)
        blocks = np.empty(len(owners), BLOCK)
        blocks["row"], blocks["count"] = (counts.cumsum() - counts)[owners], counts[owners]
        blocks["table"] = np.where(owners < len(step.tables), tables_at + owners * step.tables.shape[1], null_at)
        blocks["first"] = (np.arange(len(owners)) - (tiles.cumsum() - tiles)[owners]) * tile
        draws = _draws(step, picks, edits_at, masks_at)
        for start, part in zip(starts, (step.tokens, step.positions, step.slots, blocks, draws, *tails), strict=False):
            flat = part.reshape(-1).view(np.int32)
            words[start : start + len(flat)] = flat

        self._words[: len(words)].copy_(torch.from_numpy(words))
        views = (self._words[at : at + math.prod(shape)].view(shape) for at, shape in zip(starts, shapes, strict=False))
        tokens, positions, slots, block_view, draw_view = views
        return Fed(self._words, tokens, positions, slots, block_view, draw_view, decoding)


def _draws(step: Step, count: int, edits_at: int, masks_at: int) -> Array:
    draws, picks = np.zeros(count, DRAW), step.picks
    draws["top"] = NO_LOGPROBS
    own = draws[: len(picks)]
    for name in ("row", "target", "top", "edits", "top_k", "temperature", "top_p", "min_p", "noise"):
        own[name] = picks[name]
    own["edits_at"] = edits_at + picks["first_edit"] * (EDIT.itemsize // 4)
    own["mask_at"] = np.where(picks["mask"] == NO_MASK, NO_MASK, masks_at + picks["mask"] * step.masks.shape[1])
    return draws
