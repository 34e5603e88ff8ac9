"""The tables of edits that a device keeps. A table is sent once, and from then on the device counts each new token.

So a step carries no edits for such a sequence, and its penalties include a token that the host has not yet seen.
"""

import struct
from typing import NamedTuple

import numpy as np

from abreast.core.feed import FEED, NONE, Feeding
from abreast.core.step import EDIT, Array
from abreast.scheduler.sequence import FOREVER, Sequence

_HEAD, _PENALTIES = struct.Struct("iiii"), struct.Struct("=ifdd")
"""The two parts of a FEED."""
ONLY_TOKEN = _HEAD.pack(0, NONE, NONE, NONE) + bytes(_PENALTIES.size)
"""The FEED of a sequence without a table, still without its pick and source."""
_PICK_AND_SOURCE = struct.Struct("ii")
_LEAST_ROOM = 8
"""A table with fewer spare rows is not worth sending."""
_NO_EDITS = bytearray()


class _Kept(NamedTuple):
    table: int
    feed: bytes = ONLY_TOKEN


class Feeds:
    """Collects those of the step that is being assembled."""

    def __init__(self, feeding: Feeding) -> None:
        self.sizes, self._free = feeding, list(range(feeding.tables))[::-1]
        self._kept: dict[Sequence, _Kept] = {}
        self._records, self._counts = bytearray(), bytearray()

    def can_keep(self, sequence: Sequence, length: int) -> bool:
        """Whether the device can hold the edits for the token after so many. If so, the sequence now has a table."""
        edits, sampling = sequence.edits, sequence.sampling
        assert edits and sampling
        if length > sequence.draft_limit or not (sequence in self._kept or self._free) or not edits.need_only_counts:
            return False
        rows = len(edits.counted(sequence.tokens, length, sequence.prompt_length)[0]) // EDIT.itemsize
        if min(rows + _LEAST_ROOM, sampling.sampleable) > self.sizes.rows:
            return False
        if sequence not in self._kept:
            self._kept[sequence] = _Kept(self._free.pop())
        return True

    def release(self, sequence: Sequence) -> None:
        if kept := self._kept.pop(sequence, None):
            self._free.append(kept.table)

    def template(self, sequence: Sequence) -> bytes:
        return self._kept[sequence].feed if sequence.edits else ONLY_TOKEN

    def extend(self, records: bytearray) -> None:
        self._records += records

    def add(self, sequence: Sequence, length: int, pick: int) -> bytearray | None:
        """For the pick that samples after so many tokens. Gives the edits to send, or None if the device keeps none."""
        source = sequence.last_pick if length > len(sequence.tokens) else NONE
        if sequence.edits and length > sequence.steady_until:
            return self._send(sequence, length, pick, source) if self.can_keep(sequence, length) else None
        if sequence.edits or source != NONE:
            self._records += _PICK_AND_SOURCE.pack(pick, source) + self.template(sequence)[_PICK_AND_SOURCE.size :]
        return _NO_EDITS

    def _send(self, sequence: Sequence, length: int, pick: int, source: int) -> bytearray:
        edits, sampling, known = sequence.edits, sequence.sampling, len(sequence.tokens)
        assert edits and sampling
        params, (rows, counts) = sampling.params, edits.counted(sequence.tokens, length, sequence.prompt_length)
        grows = sampling.has_penalties and self.sizes.rows < sampling.sampleable
        longest = known + self.sizes.rows - len(counts) if grows else FOREVER
        if length < (first_ending := sequence.prompt_length + params.min_tokens):
            longest = min(longest, first_ending - 1)
        table = self._kept[sequence].table
        values = edits.repetition, params.frequency_penalty, params.presence_penalty
        self._records += _HEAD.pack(pick, source, table, len(self._counts) // counts.itemsize)
        self._records += _PENALTIES.pack(sampling.has_penalties and length > known, *values)
        self._counts += counts
        later = _HEAD.pack(0, NONE, table, NONE) + _PENALTIES.pack(sampling.has_penalties, *values)
        self._kept[sequence] = _Kept(table, later)
        sequence.steady_until = longest
        edits.drop_table()
        return rows

    def take(self) -> tuple[Array, Array]:
        """The feeds and counts that were added since the last call."""
        records, counts, self._records, self._counts = self._records, self._counts, bytearray(), bytearray()
        return np.frombuffer(records, FEED), np.frombuffer(counts, np.int32)
