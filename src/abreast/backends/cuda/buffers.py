"""A step goes to the GPU in one transfer, and its results come back in one. Both buffers stay at a fixed address."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from abreast.backends.cuda import abi
from abreast.backends.torch.ops import Frame, Inputs
from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import EDIT, NO_LOGPROBS, NO_MASK, PAGE, PICK, Array, Picked, Step
from abreast.program.program import Program

_ALIGNMENT = 4
"""Words. Triton compiles anew for a pointer that is not a multiple of 16 bytes."""


@dataclass(frozen=True)
class BufferViews(Inputs):
    """With the same padding they are the same views, so a graph can be replayed on any step."""

    words: Tensor
    blocks: dict[abi.Layout, Tensor]
    picks: Tensor
    """With offsets into ``words`` in place of the indices of their edits and masks."""
    first_rows: Tensor
    """The step's ``starts``. Each spare row is a sequence of its own, in the null slot of recurrent state."""
    decoding: bool
    """Each sequence has one token."""
    tiling: abi.Tiling
    graph_pages: int
    """Those of the longest context, if the step is padded for a graph. Otherwise 0."""

    def whole_tables(self, group: int) -> Tensor | None:
        """Past a row's last page, that one is repeated."""
        if not self.graph_pages:
            return None
        blocks = next(each for layout, each in self.blocks.items() if layout.group == group)
        starts = blocks.view(len(self.tokens), -1)[:, abi.BLOCK_TABLE, None]
        pages = torch.arange(self.graph_pages, device=starts.device).minimum(self.positions[:, None] // PAGE)
        return self.words[starts + pages]


def views(frame: Frame) -> BufferViews:
    assert isinstance(frame.inputs, BufferViews)
    return frame.inputs


class StepBuffer:
    def __init__(self, size: int, device: torch.device, program: Program, tiling: abi.Tiling, context: int) -> None:
        self._words = torch.zeros(size // 4, dtype=torch.int32, device=device)
        self._layouts, self._tiling, self._pages = abi.layouts(program), tiling, ceil_div(context, PAGE)
        self._has_adapters = bool(program.low_rank)

    @torch.inference_mode()
    def send(self, step: Step, padded: int = 0) -> BufferViews:
        """``padded`` is the rows of a decoding step's bucket. Spare rows hold token 0, in the null page."""
        decoding = len(step.tokens) == step.sequences
        rows, picks = max(padded, len(step.tokens)), max(padded, len(step.picks))
        counts = np.ones(rows, np.int32) if decoding else np.diff(step.starts)
        blocks = [self._blocks(layout, counts, decoding) for layout in self._layouts]
        by_row, draws = (step.tokens, step.positions, *step.slots, step.state_in, step.state_out), np.zeros(picks, PICK)
        if self._has_adapters and (padded or len(step.adapters)):  # a graph always holds the adapters' ops
            by_row += (step.adapters,)
        # What kernels get pointers to comes first, and has sizes that follow from the bucket alone.
        fixed = draws, np.arange(rows + 1, dtype=np.int32) if decoding else step.starts, *(it for it, _ in blocks)
        others = *fixed, step.tables, np.zeros(1, np.int32), step.edits, step.masks
        sizes = [rows] * len(by_row) + [each.nbytes // 4 for each in others]
        starts = list(itertools.accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0))
        tables_at, null_at, edits_at, masks_at, end = starts[-5:]

        for layout, (each, owners) in zip(self._layouts, blocks, strict=True):
            table = tables_at + (layout.group * step.sequences + owners) * step.tables.shape[2]
            each["table"] = np.where(owners < step.sequences, table, null_at)
        draws["top"], draws[: len(step.picks)] = NO_LOGPROBS, step.picks
        draws["first_edit"] = edits_at + draws["first_edit"] * (EDIT.itemsize // 4)
        draws["mask"] = np.where(draws["mask"] == NO_MASK, NO_MASK, masks_at + draws["mask"] * step.masks.shape[1])
        words = np.zeros(end, np.int32)
        for start, part in zip(starts, (*by_row, *others), strict=False):
            words[start : start + part.nbytes // 4] = part.reshape(-1).view(np.int32)
        self._words[:end].copy_(torch.from_numpy(words))

        parts = (self._words[start : start + size] for start, size in zip(starts, sizes, strict=False))
        tokens, positions, *slots, state_in, state_out = itertools.islice(parts, 4 + len(step.slots))
        *adapters, sent, first_rows = itertools.islice(parts, len(by_row) - len(slots) - 2)
        sent, by_layout = sent.view(picks, PICK.itemsize // 4), dict(zip(self._layouts, parts, strict=False))
        plain = step, tokens, positions, slots, sent[:, 0], state_in, state_out, adapters[0] if adapters else tokens[:0]
        graph_pages = self._pages if padded else 0
        return BufferViews(*plain, self._words, by_layout, sent, first_rows, decoding, self._tiling, graph_pages)

    def _blocks(self, layout: abi.Layout, counts: Array, decoding: bool) -> tuple[Array, Array]:
        """The blocks, still without their tables, and the sequence of each."""
        tile = self._tiling.query_tile(decoding, layout.head_dim)
        tiles = -(-counts * layout.queries // tile)
        owners = np.repeat(np.arange(len(counts)), tiles)
        blocks = np.empty(len(owners), abi.BLOCK)
        blocks["row"], blocks["count"] = (counts.cumsum() - counts)[owners], counts[owners]
        blocks["first"] = (np.arange(len(owners)) - (tiles.cumsum() - tiles)[owners]) * tile
        return blocks, owners


class ResultBuffer:
    def __init__(self, rows: int, device: torch.device) -> None:
        self.words = torch.zeros(rows, abi.RESULT_WORDS, dtype=torch.int32, device=device)

    def collect(self, picks: Array, picked: Picked) -> None:
        words, starts, tops = self.words[: len(picks)].cpu().numpy(), picked.starts[:-1], picks["top"]
        picked.words[starts[:, None] + np.arange(3)] = words[:, :3]
        if tops.max() > 0:
            rows, places = np.nonzero((np.arange(abi.MOST_TOP) < tops[:, None]) & (tops <= abi.MOST_TOP)[:, None])
            picked.words[starts[rows] + 3 + places] = words[rows, abi.TOP_TOKENS + places]
            picked.words[starts[rows] + 3 + tops[rows] + places] = words[rows, abi.TOP_LOGPROBS + places]

    def sort_long_tops(self, logits: Tensor, first: int, tops: Array, picked: Picked) -> None:
        """For the rows that want more than the sampler reports. Each takes a transfer of its own."""
        for row in np.flatnonzero(tops > abi.MOST_TOP).tolist():
            top, start = int(tops[row]), picked.starts[first + row] + 3
            best, order = logits[row].float().sort(descending=True, stable=True)
            logprobs = best[:top] - self.words[first + row].view(torch.float32)[abi.SHIFT]
            picked.words[start : start + 2 * top] = torch.cat((order[:top].int(), logprobs.view(torch.int32))).cpu()
