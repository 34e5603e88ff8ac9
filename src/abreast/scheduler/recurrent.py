"""Recurrent state. It cannot be rewound, so whatever may be needed again is written to a slot of its own.

No slot is ever copied. A step reads one slot for each sequence, and may write the state after any of its tokens: for a
fork, for a drafted token, or as a snapshot. Snapshots have the names of pages, and the least recently used is evicted.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from abreast.core.step import NULL_STATE, PAGE
from abreast.scheduler import snapshots
from abreast.scheduler.pages import PagePool
from abreast.scheduler.sequence import Sequence

LEAST_STATES = 4
"""The null slot, and for one sequence the snapshot that it resumes at, its own state, and its next snapshot."""
_SNAPSHOT_SHARE = 4
"""One slot in so many is left to snapshots, however many sequences wait."""


def most_sequences(states: int) -> int:
    """That may run at once with this many slots."""
    return states - 1 - states // _SNAPSHOT_SHARE


@dataclass(slots=True)
class Holding:
    """The slots of one running sequence."""

    slots: dict[int, int]
    """By the count of tokens that each has seen. With no step in flight there is one, or none at position 0."""
    marks: list[int] = field(default_factory=list)
    """Where it is to leave snapshots, the most useful first."""
    reserved: list[int] = field(default_factory=list)
    """For the last tokens of the span that is being planned. Without any, it updates its slot in place."""
    latest: bytes = b""
    """The name of the snapshot that follows it page by page, for a preemption or a chat that keeps the reply."""


class RecurrentStates:
    def __init__(self, count: int, prefix_caching: bool, markers: Collection[int]) -> None:
        self.pool = PagePool(count)
        self.holdings: dict[Sequence, Holding] = {}
        self._prefix_caching, self._markers = prefix_caching, np.array(list(markers), np.int32)

    def admit(self, sequence: Sequence, hit: int, pages_hit: int) -> None:
        """It leaves so few snapshots that the less useful ones do not evict the others."""
        slots = {hit: self.pool.hold(self.pool.by_name[sequence.page_name(hit // PAGE - 1)])} if hit else {}
        marks = snapshots.in_prompt(sequence, self._markers, pages_hit) if self._prefix_caching else []
        self.holdings[sequence] = Holding(slots, [mark for mark in marks if mark > hit][: self.pool.count // 2 - 1])

    def share(self, sequence: Sequence, other: Sequence) -> None:
        """Has it leave a snapshot for one that waits."""
        marks, branch = self.holdings[sequence].marks, snapshots.at_branch(sequence, other)
        if self._prefix_caching and branch > sequence.computed and branch not in marks:
            marks.insert(0, branch)

    def has(self, sequence: Sequence, position: int) -> bool:
        return position in self.holdings[sequence].slots

    def fork(self, parent: Sequence, child: Sequence, shared: int) -> None:
        self.holdings[child] = Holding({shared: self.pool.hold(self.holdings[parent].slots[shared])})

    def held(self, sequence: Sequence) -> list[int]:
        holding = self.holdings[sequence]
        return [*holding.slots.values(), *holding.reserved]

    def reserve(self, sequence: Sequence, drafted: int, keep: bool = False) -> bool:
        """A slot for the state after its span, and one for each drafted token, of which any may be the last right one.

        With a draft, or to ``keep`` it, the old state stays too. Drafts leave half of the snapshots' share alone.
        """
        pool, holding = self.pool, self.holdings[sequence]
        slot = holding.slots.get(start := sequence.planned)
        snapshot = slot in pool.names or (self._prefix_caching and start > sequence.computed and start % PAGE == 0)
        in_place = slot is not None and pool.holders[slot] == 1 and not (snapshot and pool.free)
        if slot is not None and in_place and not (drafted or keep or holding.reserved):
            pool.forget(slot)
            return True
        missing = 1 + drafted - len(holding.reserved)
        if missing + (pool.count // _SNAPSHOT_SHARE // 2 if drafted else 0) > pool.free:
            return False
        holding.reserved += [pool.take() for _ in range(missing)]
        return True

    def route(self, sequence: Sequence, start: int, stop: int) -> tuple[int, list[int]]:
        """The slot that a span reads, and the one that each of its tokens writes. ``stop`` counts the draft too.

        It is called once every span has reserved, so forks and snapshots take only what is left.
        """
        pool, holding = self.pool, self.holdings[sequence]
        slots, source = holding.slots, holding.slots.get(start, NULL_STATE)
        own, holding.reserved = holding.reserved or [slots.pop(start)], []
        slots.update(zip(range(stop - len(own) + 1, stop + 1), own, strict=True))
        if stop - start > len(own):
            latest = [snapshots.page_start(stop)] if self._follows else []
            marks = [it for it in holding.marks + latest if start < it < stop and not self._cached(sequence, it)]
            for position in [shared for _, shared in sequence.forks] + marks:
                if start < position < stop and position not in slots and pool.free:
                    slots[position] = pool.take()
        return source, [slots.get(position, NULL_STATE) for position in range(start + 1, stop + 1)]

    def advance(self, sequence: Sequence, start: int) -> None:
        """Names the step's snapshots, and lets go of past states. The most useful are evicted last."""
        pool, holding = self.pool, self.holdings[sequence]
        slots, marks = holding.slots, holding.marks
        for position in sorted(slots) if self._prefix_caching else ():
            if start < position <= sequence.computed and position % PAGE == 0 and not self._cached(sequence, position):
                name = sequence.page_name(position // PAGE - 1)
                if position in marks:
                    pool.name(slots[position], name)
                elif self._follows:
                    pool.forget(pool.by_name.get(holding.latest, NULL_STATE))
                    pool.name(slots[position], name)
                    holding.latest = name
        if len(slots) > 1:
            for position in dict.fromkeys([*(slots.keys() - {start, *marks}), *marks[::-1], start]):
                if position in slots and position < sequence.computed:
                    pool.release(slots.pop(position))

    def roll_back(self, sequence: Sequence, length: int) -> None:
        holding = self.holdings[sequence]
        dropped = [holding.slots.pop(position) for position in list(holding.slots) if position > length]
        for slot in dropped + holding.reserved:
            self.pool.release(slot)
        holding.reserved = []

    @property
    def _follows(self) -> bool:
        """Whether there is room for a snapshot at each sequence's latest page, without evicting better ones."""
        return self._prefix_caching and self.pool.count > _SNAPSHOT_SHARE * (len(self.holdings) + 1)

    def _cached(self, sequence: Sequence, position: int) -> bool:
        return sequence.page_name(position // PAGE - 1) in self.pool.by_name
