"""What the model remembers of each sequence: its pages in every group of the KV cache, its recurrent state, and the
prefix cache over both. The scheduler knows only these operations.
"""

import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from abreast.core.sizes import ceil_div, round_up
from abreast.core.step import NULL_PAGE, PAGE
from abreast.scheduler.pages import PagePool
from abreast.scheduler.recurrent import RecurrentStates
from abreast.scheduler.sequence import Sequence

Copies = list[tuple[int, int, int]]
_MOST_TOP = 5
"""A page keeps its tokens' scores if they list at most this many top tokens. The memory plan allows for that."""


def least_pages(window: int | None, length: int, step_tokens: int) -> int:
    """What a group must hold for one sequence to reach this length. A window may begin in the middle of a page."""
    whole = ceil_div(length, PAGE)
    return min(whole, ceil_div(window - 1 + step_tokens, PAGE) + 1) if window else whole


class Group(NamedTuple):
    """The layers that have the same window. Pages that have left it are the null page in a sequence's table."""

    pool: PagePool
    window: int | None
    tables: dict[Sequence, "array[int]"]

    def first_page(self, position: int) -> int:
        """The index of the first page that a token at this position reads."""
        return max(0, position - self.window + 1) // PAGE if self.window else 0


class StateManager:
    def __init__(
        self,
        windows: Iterable[int | None],
        pages: Iterable[int],
        prefix_caching: bool,
        states: int = 1,
        markers: Collection[int] = (),
    ) -> None:
        """``states`` counts the slots of recurrent state with the null slot. ``markers`` are the special tokens."""
        self.groups = [Group(PagePool(count), window, {}) for window, count in zip(windows, pages, strict=True)]
        self.recurrent = RecurrentStates(states, prefix_caching, markers) if states > 1 else None
        self._prefix_caching = prefix_caching
        self.pools = [group.pool for group in self.groups] + ([self.recurrent.pool] if self.recurrent else [])
        self.on_advance: Callable[[Sequence, int], None] | None = None
        """Called at the end of ``advance``."""
        windows_move = {(window - 1) % PAGE for _, window, _ in self.groups if window}
        self.eventful = set(range(PAGE)) if self.recurrent else {0, *windows_move}
        """After a step of one token, ``advance`` has nothing to do unless ``computed % PAGE`` is among these."""

    @property
    def usage(self) -> float:
        """The share that sequences hold of the fullest group's pages, or of the slots."""
        return max(len(pool.holders) / (pool.count - 1) for pool in self.pools)

    @property
    def capacity(self) -> int:
        """The tokens that the largest group holds."""
        return PAGE * (max(pool.count for pool, _, _ in self.groups) - 1)

    def look_up(self, sequence: Sequence) -> int:
        """How many of its first tokens the prefix cache can give. Scores that the cache keeps are copied into it."""
        first = self.groups[0].pool
        while (end := (sequence.scored // PAGE + 1) * PAGE) <= len(sequence.scores):
            kept = first.scores.get(sequence.page_name(end // PAGE - 1))
            if kept is None or kept.dtype != sequence.scores.dtype:
                break
            sequence.scores[end - PAGE : end], sequence.scored = kept, end
        return self.longest_hit(sequence, self._has, sequence.reusable)

    def _has(self, pool: int, name: bytes) -> bool:
        return name in self.pools[pool].by_name

    def _has_pages(self, pool: int, name: bytes) -> bool:
        """As if every page ended in a snapshot."""
        return pool == len(self.groups) or self._has(pool, name)

    def longest_hit(self, sequence: Sequence, has: Callable[[int, bytes], bool], most: int) -> int:
        """Of at most so many tokens. ``has`` says whether an entry of one of the ``pools`` is at hand."""
        hit = shortest = 0  # a hit must be so long that every missing page has left its group's window
        for end in range(PAGE, most + 1, PAGE) if self._prefix_caching else ():
            name = sequence.page_name(end // PAGE - 1)
            for index, (_, window, _) in enumerate(self.groups):
                if not has(index, name):
                    if window is None:
                        return hit
                    shortest = max(shortest, end + window - 1)
            hit = end if end >= shortest and (self.recurrent is None or has(len(self.groups), name)) else hit
        return hit

    def uncached(self, sequence: Sequence, start: int, stop: int) -> list[bytes]:
        """The names that computing these positions may add to the prefix cache."""
        names = sequence.page_names(start, stop) if self._prefix_caching else ()
        return [name for name in names if any(name not in pool.by_name for pool in self.pools)]

    def room_check(self, sequence: Sequence, hit: int, step_tokens: int) -> Callable[[list[Sequence], int], bool]:
        """Makes a test of whether each group has room for the rest of its tokens, and for so many spare pages.

        The test changes nothing, but counts as released all the sequences that it has been given so far.
        """
        length, needs = len(sequence.tokens), []
        for group, pages in zip(self.groups, self._found(sequence, hit), strict=True):
            held = {page for page in pages if page in group.pool.holders}
            needed = ceil_div(length, PAGE) - group.first_page(hit) - len(held)
            needs.append((group, held, min(needed, least_pages(group.window, length, step_tokens)), Counter[int]()))
        freed, recurrent, slots = [0] * len(needs), self.recurrent, Counter[int]()

        def has_slot(released: Iterable[Sequence]) -> bool:
            if recurrent is None:
                return True
            slots.update(slot for other in released for slot in recurrent.held(other))
            return recurrent.pool.free > 0 or any(recurrent.pool.holders[slot] == slots[slot] for slot in slots)

        def has_room(released: Collection[Sequence], spare: int) -> bool:
            for other, (index, ((pool, _, tables), held, _, holds)) in itertools.product(released, enumerate(needs)):
                holds.update(pages := [page for page in tables[other] if page != NULL_PAGE and page not in held])
                freed[index] += sum(holds[page] == pool.holders[page] for page in pages)
            return has_slot(released) and all(
                needed + spare <= group.pool.free + more
                for (group, _, needed, _), more in zip(needs, freed, strict=True)
            )

        return has_room

    def admit(self, sequence: Sequence, hit: int) -> None:
        """Gives it what ``look_up`` found."""
        self._attach(sequence, hit, self._found(sequence, hit))
        if self.recurrent:
            self.recurrent.admit(sequence, hit, self.longest_hit(sequence, self._has_pages, sequence.reusable))

    def share(self, running: Iterable[Sequence], waiting: Iterable[Sequence]) -> None:
        """Sees to it that those who wait will find in the prefix cache what they have in common with those who run."""
        if self.recurrent:
            for sequence, other in itertools.product(running, waiting):
                self.recurrent.share(sequence, other)

    def _found(self, sequence: Sequence, hit: int) -> list[list[int]]:
        return [
            [group.pool.by_name[name] for name in sequence.page_names(group.first_page(hit) * PAGE, hit)]
            for group in self.groups
        ]

    def fork(self, parent: Sequence, child: Sequence, shared: int) -> bool:
        """Shares the first tokens' state with the child. False if the parent no longer has all that it needs."""
        found = [group.tables[parent][group.first_page(shared) : ceil_div(shared, PAGE)] for group in self.groups]
        if any(NULL_PAGE in pages for pages in found) or (self.recurrent and not self.recurrent.has(parent, shared)):
            return False
        self._attach(child, shared, found)
        parent.writable = 0
        if self.recurrent:
            self.recurrent.fork(parent, child, shared)
        return True

    def _attach(self, sequence: Sequence, length: int, found: Iterable[Iterable[int]]) -> None:
        for group, pages in zip(self.groups, found, strict=True):
            group.tables[sequence] = array("i", [NULL_PAGE] * group.first_page(length) + [*map(group.pool.hold, pages)])

    def reserve(self, sequence: Sequence, stop: int, copies: Copies, keep_state: bool = False) -> bool:
        """Gives it pages and slots of its own to write in, up to position ``stop``: all, or else none.

        A group without a window will keep every token, so it reserves for all that are known at once. With
        ``keep_state``, the recurrent state before the span stays, so that the span can be rolled back.
        """
        current, needs = sequence.planned // PAGE, []
        for pool, window, tables in self.groups:
            table = tables[sequence]
            shared = current < len(table) and pool.holders[table[current]] > 1
            missing = ceil_div(stop if window else max(stop, len(sequence.tokens)), PAGE) - len(table)
            if shared + missing > pool.free:
                return False
            needs.append((pool, table, shared, missing))
        drafted = max(0, stop - max(len(sequence.tokens), sequence.planned + 1))  # a token that is fed forward is none
        if self.recurrent and not self.recurrent.reserve(sequence, drafted, keep_state):
            return False
        for index, (pool, table, shared, missing) in enumerate(needs):
            if shared:
                copies.append((index, table[current], pool.take()))
                pool.release(table[current])
                table[current] = copies[-1][2]
            for _ in range(missing):
                table.append(pool.take())
            pool.forget(table[current])  # about to change, if it was full once
        sequence.writable = 0 if self.recurrent else round_up(stop, PAGE)
        return True

    def advance(self, sequence: Sequence, start: int) -> None:
        """After a step from position ``start``: names the pages that it filled, and frees those that left a window."""
        for index in range(start // PAGE, sequence.computed // PAGE) if self._prefix_caching else ():
            name, end = sequence.page_name(index), (index + 1) * PAGE
            for pool, _, tables in self.groups:
                pool.name(tables[sequence][index], name)
            complete = sequence.score_from <= max(1, end - PAGE) and end <= sequence.scored
            if complete and sequence.score_top <= _MOST_TOP:
                self.groups[0].pool.scores[name] = sequence.scores[end - PAGE : end].copy()
        for group in self.groups:
            for index in range(group.first_page(start), group.first_page(sequence.computed)) if group.window else ():
                group.pool.release(group.tables[sequence][index])
                group.tables[sequence][index] = NULL_PAGE
        if self.recurrent:
            self.recurrent.advance(sequence, start)
        if self.on_advance:
            self.on_advance(sequence, start)

    def roll_back(self, sequence: Sequence, length: int) -> None:
        """Frees the pages past this length. The last goes first, so that the start of a prefix is evicted last."""
        sequence.writable = 0
        for pool, _, tables in self.groups:
            table = tables[sequence]
            while len(table) > ceil_div(length, PAGE) and table[-1] != NULL_PAGE:
                pool.release(table.pop())
        if self.recurrent:
            self.recurrent.roll_back(sequence, length)

    def release(self, sequence: Sequence) -> None:
        self.roll_back(sequence, 0)
        for group in self.groups:
            del group.tables[sequence]
        if self.recurrent:
            del self.recurrent.holdings[sequence]

    def forget(self, sequence: Sequence | None = None) -> None:
        """Takes one sequence's pages and snapshots out of the prefix cache, or all."""
        for pool in self.pools:
            for name in sequence.page_names(0, sequence.computed) if sequence else list(pool.by_name):
                pool.forget(pool.by_name.get(name, NULL_PAGE))
