"""A step goes to the GPU in one transfer, and its results come back in one. Both buffers stay at a fixed address."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.backends.base import Limits
from abreast.backends.cuda import abi
from abreast.backends.cuda.footprint import GpuFootprint
from abreast.backends.torch.ops import Frame, Inputs
from abreast.core.feed import FedStep
from abreast.core.sizes import MIB, ceil_div, round_up
from abreast.core.step import EDIT, NO_LOGPROBS, NO_MASK, PAGE, PICK, Array, Picked, Step
from abreast.program.program import Program

_ALIGNMENT = 4
"""Words. Triton compiles anew for a pointer that is not a multiple of 16 bytes."""
_PICK_WORDS = PICK.itemsize // 4
_MOST_PINNED = 4 * MIB
"""Words. torch keeps pinned memory for good, so a larger step goes from plain memory, and waits for the GPU."""
_NOTHING = np.zeros(0, np.int32)


class Bucket(NamedTuple):
    """The sizes to which a step is padded for a graph."""

    rows: int
    decoding: bool = True


class FeedOffsets(NamedTuple):
    """In the step buffer."""

    picks: int
    feeds: int
    counts: int
    tables: int


@dataclass(frozen=True)
class BufferViews(Inputs):
    """With the same padding they are the same views, so a graph can be replayed on any step."""

    words: Tensor
    blocks: dict[abi.Layout, Tensor]
    picks: Tensor
    """With offsets into ``words`` in place of the indices of their edits and masks."""
    first_rows: Tensor
    """The step's ``starts``. In decoding each spare row is a sequence; otherwise all are one, and empty ones follow."""
    decoding: bool
    """Each sequence has one token."""
    tiling: abi.Tiling
    graph_pages: int
    """Those of the longest context, if the step is padded for a graph. Otherwise 0."""

    def whole_tables(self, group: int) -> Tensor | None:
        """For a decoding step. Past a row's last page, that one is repeated."""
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
    """It holds one step, and after that the tables of edits that stay from step to step.

    A transfer waits its turn in the GPU's stream. So the next step can be sent while this one still runs.
    """

    feed_offsets: FeedOffsets
    """Of the last step that was sent."""

    def __init__(
        self, footprint: GpuFootprint, limits: Limits, device: torch.device, program: Program, tiling: abi.Tiling
    ) -> None:
        self._tables_at = round_up(footprint.step_buffer(limits) // 4, _ALIGNMENT)
        self.words = torch.zeros(self._tables_at + footprint.edit_tables(limits) // 4, dtype=torch.int32, device=device)
        self._layouts, self._tiling, self._limits = abi.layouts(program), tiling, limits
        self._has_adapters, self._on_gpu = bool(program.low_rank), device.type == "cuda"
        self._views: dict[Bucket, BufferViews] = {}

    @torch.inference_mode()
    def send(self, step: Step, bucket: Bucket | None = None) -> BufferViews:
        """Spare rows hold token 0, in the null page and the null slot of recurrent state."""
        rows, decoding = bucket or (len(step.tokens), len(step.tokens) == step.sequences)
        first_rows = np.arange(rows + 1, dtype=np.int32) if decoding else step.starts
        if bucket and not decoding:
            first_rows = np.full(min(rows, self._limits.sequences + 1) + 1, rows, np.int32)
            first_rows[: len(step.starts)] = step.starts
        blocks = [self._blocks(layout, first_rows, decoding, bool(bucket)) for layout in self._layouts]
        by_row = step.tokens, step.positions, *step.slots, step.state_in, step.state_out
        if self._has_adapters and (bucket or len(step.adapters)):  # a graph always holds the adapters' ops
            by_row += (step.adapters,)
        picks = np.zeros(max(rows if bucket else 0, len(step.picks)), PICK)
        # What kernels get pointers to comes first, and has sizes that follow from the bucket alone.
        others = picks, first_rows, *(it for it, _ in blocks), np.zeros(ceil_div(rows, PAGE), np.int32), step.tables
        others += step.edits, step.masks, *((step.feeds, step.counts) if isinstance(step, FedStep) else [_NOTHING] * 2)
        sizes = [rows] * len(by_row) + [each.nbytes // 4 for each in others]
        starts = list(itertools.accumulate((round_up(size, _ALIGNMENT) for size in sizes), initial=0))
        null_at, tables_at, edits_at, masks_at, feeds_at, counts_at, end = starts[-7:]
        self.feed_offsets = FeedOffsets(starts[len(by_row)], feeds_at, counts_at, self._tables_at)

        for layout, (each, owners) in zip(self._layouts, blocks, strict=True):
            table = tables_at + (layout.group * step.sequences + owners) * step.tables.shape[2]
            each["table"] = np.where(owners < step.sequences, table, null_at)
        picks["top"] = NO_LOGPROBS
        picks.view(np.int32)[: len(step.picks) * _PICK_WORDS] = step.picks.view(np.int32)
        picks["first_edit"] = edits_at + picks["first_edit"] * (EDIT.itemsize // 4)
        picks["mask"] = np.where(picks["mask"] == NO_MASK, NO_MASK, masks_at + picks["mask"] * step.masks.shape[1])
        # torch gives out a pinned block again only once the copy from it is over.
        staged = torch.empty(end, dtype=torch.int32, pin_memory=(pinned := self._on_gpu and end <= _MOST_PINNED))
        words = staged.numpy()
        words[:null_at] = 0
        for start, part in zip(starts, (*by_row, *others), strict=False):
            if part.size:
                words[start : start + part.nbytes // 4] = part.reshape(-1).view(np.int32)
        self.words[: self._tables_at][:end].copy_(staged, non_blocking=pinned)

        if bucket in self._views:
            return replace(self._views[bucket], step=step)
        parts = (self.words[start : start + size] for start, size in zip(starts, sizes, strict=False))
        tokens, positions, *slots, state_in, state_out = itertools.islice(parts, 4 + len(step.slots))
        *adapters, sent, firsts = itertools.islice(parts, len(by_row) - len(slots) - 2)
        sent, by_layout = sent.view(len(picks), _PICK_WORDS), dict(zip(self._layouts, parts, strict=False))
        plain = step, tokens, positions, slots, sent[:, 0], state_in, state_out, adapters[0] if adapters else tokens[:0]
        graph_pages = ceil_div(self._limits.context, PAGE) if bucket else 0
        made = BufferViews(*plain, self.words, by_layout, sent, firsts, decoding, self._tiling, graph_pages)
        return self._views.setdefault(bucket, made) if bucket else made

    def _blocks(self, layout: abi.Layout, first_rows: Array, decoding: bool, padded: bool) -> tuple[Array, Array]:
        """The blocks, still without their tables, and the sequence of each. Spare blocks have a count of 0."""
        tile, counts = self._tiling.query_tile(decoding, layout.head_dim), first_rows[1:] - first_rows[:-1]
        tiles = -(-counts * layout.queries // tile)
        owners = np.repeat(np.arange(len(counts)), tiles)
        most = int(first_rows[-1]) * layout.queries // tile + len(counts) if padded and not decoding else len(owners)
        blocks = np.zeros(most, abi.BLOCK)
        real = blocks[: len(owners)]
        real["row"], real["count"] = first_rows[owners], counts[owners]
        real["first"] = (np.arange(len(owners)) - (tiles.cumsum() - tiles)[owners]) * tile
        return blocks, np.pad(owners, (0, most - len(owners))) if most > len(owners) else owners


class ResultBuffer:
    def __init__(self, rows: int, device: torch.device) -> None:
        self.words = torch.zeros(rows, abi.RESULT_WORDS, dtype=torch.int32, device=device)

    def fetch(self, picks: Array, picked: Picked) -> Callable[[], Picked]:
        """Queues the transfer, ahead of any later step. The function that it gives waits, and fills in the records."""
        on_gpu = self.words.is_cuda
        copy = torch.empty(len(picks), abi.RESULT_WORDS, dtype=torch.int32, pin_memory=on_gpu)
        copy.copy_(self.words[: len(picks)], non_blocking=on_gpu)
        arrived = torch.cuda.current_stream(self.words.device).record_event() if on_gpu else None

        def collect() -> Picked:
            if arrived:
                arrived.synchronize()
            words, starts, tops = copy.numpy(), picked.starts[:-1], picks["top"]
            picked.words[starts[:, None] + np.arange(3)] = words[:, :3]
            if tops.max(initial=0) > 0:
                rows, places = np.nonzero((np.arange(abi.MOST_TOP) < tops[:, None]) & (tops <= abi.MOST_TOP)[:, None])
                picked.words[starts[rows] + 3 + places] = words[rows, abi.TOP_TOKENS + places]
                picked.words[starts[rows] + 3 + tops[rows] + places] = words[rows, abi.TOP_LOGPROBS + places]
            return picked

        return collect

    def sort_long_tops(self, logits: Tensor, first: int, tops: Array, picked: Picked) -> None:
        """For the rows that want more than the sampler reports. Each takes a transfer of its own."""
        for row in np.flatnonzero(tops > abi.MOST_TOP).tolist():
            top, start = int(tops[row]), picked.starts[first + row] + 3
            best, order = logits[row].float().sort(descending=True, stable=True)
            logprobs = best[:top] - self.words[first + row].view(torch.float32)[abi.SHIFT]
            picked.words[start : start + 2 * top] = torch.cat((order[:top].int(), logprobs.view(torch.int32))).cpu()
