"""One step's work and its result, as flat arrays. This is all that passes between the scheduler and a backend."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

PAGE = 16
"""Tokens in a page of the KV cache."""
NULL_PAGE = 0
"""Pads page tables, and stands for pages that have left a window. No sequence ever holds it."""
NULL_STATE = 0
"""The slot of recurrent state that no sequence holds. Its contents are never used, and padding may write to it."""

PICK = np.dtype(
    [
        ("row", "i4"),  # the token of the step whose logits are read
        ("target", "i4"),  # the token to score, or SAMPLE
        ("top", "i4"),  # how many top logprobs to report, or NO_LOGPROBS
        ("first_edit", "i4"),
        ("edits", "i4"),
        ("mask", "i4"),  # a row of Step.masks, or NO_MASK
        ("top_k", "i4"),  # 0 keeps all
        ("temperature", "f4"),  # 0 is greedy
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("noise", "f8"),  # in [0, 1): where the draw falls among the kept tokens, taken in id order
    ]
)
"""What to make of one row of logits."""
SAMPLE = NO_LOGPROBS = NO_MASK = -1

EDIT = np.dtype([("token", "i4"), ("bias", "f4"), ("repetition", "f4"), ("penalty", "f4")])
"""A change to one logit: add the bias, scale it down by ``repetition``, take off the penalty. One edit a token."""

SAMPLER_BYTES = 4 << 20
"""What a step's edits may take beyond one for each token of its sequences. The memory plan allows for it."""

NOT_FINITE = -1
"""In place of a token: the logits held NaN or infinity."""
NOTHING_ALLOWED = -2
"""In place of a token: the mask and the edits left no token."""
_SHORT, _FEW_PICKS = 512, 48
_EMPTY = np.zeros(0, np.int32)


def mask_bytes(vocabulary: int) -> int:
    """Of a row of ``Step.masks``. A step has at most one for each sequence, and for each drafted token."""
    return (vocabulary + 31) // 32 * 4


@dataclass(frozen=True)
class Step:
    tokens: Array
    positions: Array
    slots: Array
    """For each group of the KV cache, where each token's key and value go: page * PAGE + offset."""
    starts: Array
    """Sequence i owns the tokens from starts[i] to starts[i + 1], which have consecutive positions."""
    tables: Array
    """For each group, the pages of each sequence from its position 0, padded with the null page to one width."""
    copies: Array
    """Rows of a group and two of its pages, from and to. They are copied in order before anything is written."""
    picks: Array
    edits: Array
    masks: Array
    """Rows of 32-bit words. Bit t says that token t may be sampled."""
    state_in: Array = field(default_factory=lambda: _EMPTY)
    """For each sequence, the slot with its recurrent state before its first token. The null slot stands for zeros."""
    state_out: Array = field(default_factory=lambda: _EMPTY)
    """For each token, the slot that keeps the state after it, or the null slot. Both are empty without such state.

    A sequence's last token always has a slot, which may be its ``state_in``. No other slot is both read and written in
    a step, or written twice. Several sequences may read one.
    """
    adapters: Array = field(default_factory=lambda: _EMPTY)
    """For each token, the slot of its LoRA adapter, or 0 for the base model. Empty if no token has one."""
    types: Array = field(default_factory=lambda: _EMPTY)
    """For each token of an encoder, 0, or 1 in the second text of a pair. Empty stands for zeros."""

    @property
    def sequences(self) -> int:
        return len(self.starts) - 1

    def check(
        self,
        vocabulary: int,
        sampleable: int,
        context: int,
        pages: Sequence[int],
        budget: int,
        states: int = 0,
        adapters: int = 0,
    ) -> None:
        """The last guard before kernels that check no bounds. Requests were checked already, so a failure is a bug."""
        # On lists: in a decoding step, each of NumPy's functions is fetched from memory, and costs more than all this.
        starts, positions = self.starts.tolist(), self.positions.tolist()
        count, edits, masks = len(self.tokens), len(self.edits), len(self.masks)
        holds = (
            0 < count <= budget
            and len(self.picks) <= budget
            and count == len(positions) == starts[-1]
            and self.slots.shape == (len(pages), count)
            and starts[0] == 0
            and self.tables.shape[:2] == (len(pages), len(starts) - 1)
            and all(
                start < stop <= count and positions[stop - 1] - positions[start] == stop - 1 - start
                for start, stop in itertools.pairwise(starts)
            )
            and _within(self.tokens, vocabulary)
            and _within(self.positions, min(context, self.tables.shape[2] * PAGE))
            and all(
                _within(self.slots[group], limit * PAGE) and _within(self.tables[group], limit)
                for group, limit in enumerate(pages)
            )
            and all(
                0 <= group < len(pages) and 0 <= source < pages[group] and 0 <= copy < pages[group]
                for group, source, copy in self.copies.tolist()
            )
            and all(
                0 <= row < count
                and SAMPLE <= target < vocabulary
                and NO_LOGPROBS <= top <= sampleable
                and NO_MASK <= mask < masks
                and 0 <= first_edit <= first_edit + own_edits <= edits
                for row, target, top, first_edit, own_edits, mask, *_ in _extremes(self.picks).tolist()
            )
            and (states == 0 or (len(self.state_in), len(self.state_out)) == (len(starts) - 1, count))
            and (states == 0 or (_within(self.state_in, states) and _within(self.state_out, states)))
            and (len(self.adapters) == 0 or (len(self.adapters) == count and _within(self.adapters, 1 + adapters)))
            and (len(self.types) == 0 or (len(self.types) == count and _within(self.types, 2)))
            and (edits == 0 or _within(self.edits["token"], sampleable))
            and (masks == 0 or self.masks.shape[1] * 32 >= sampleable)
        )
        if not holds:
            raise AssertionError("A step was out of bounds, and was not run. This is a bug in Abreast.")


def _extremes(picks: Array) -> Array:
    """Of many picks, those with the least and the most of each index. If they are within their bounds, so are all."""
    if len(picks) <= _FEW_PICKS:
        return picks
    indices = np.array([picks[name] for name in ("first_edit", "edits", "row", "target", "top", "mask")], np.int64)
    last_edit = (indices[0] + indices[1]).argmax()
    return picks.take([*indices.argmin(1).tolist(), *indices.argmax(1).tolist(), last_edit])


def _within(values: Array, limit: int) -> bool:
    if values.size > _SHORT:
        return bool(values.min() >= 0 and values.max() < limit)
    listed = values.ravel().tolist()
    return not listed or (min(listed) >= 0 and max(listed) < limit)


@functools.cache
def record_type(top: int) -> np.dtype[Any]:
    """The result of a pick: its token, and the ``top`` likeliest tokens, best first."""
    tops = [("top_tokens", "i4", (max(top, 0),)), ("top_logprobs", "f4", (max(top, 0),))]
    return np.dtype([("token", "i4"), ("logprob", "f4"), ("rank", "i4"), *tops])


@dataclass(frozen=True)
class Picked:
    """The records of a step's picks, end to end in 32-bit words. Of a program that pools, each is a float32 vector."""

    words: Array
    starts: Array

    @staticmethod
    def layout(picks: Array) -> Array:
        sizes = (3 + 2 * max(top, 0) for top in picks["top"].tolist())
        return np.array([0, *itertools.accumulate(sizes)], np.int64)

    @classmethod
    def blank(cls, picks: Array) -> "Picked":
        starts = cls.layout(picks)
        return cls(np.zeros(starts[-1], np.int32), starts)

    def records(self, first: int, count: int, top: int) -> Array:
        """A view of consecutive picks that have the same ``top``."""
        return self.words[self.starts[first] : self.starts[first + count]].view(record_type(top))
