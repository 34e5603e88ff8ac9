"""Which rank each one waits for in ``send`` or ``recv``. The rank that would close a circle of waits sees that."""

import contextlib
import itertools
import select
import weakref
from abc import ABC, abstractmethod
from typing import Any

from abreast.core.step import Array
from abreast.distributed import network


class Waits(ABC):
    """A number for each rank of the world: 0, or one more than the rank that it waits for.

    A rank ends its wait before its peer can go on. So a rank that waits for a stuck one, and still does at a second
    look, is stuck too.
    """

    @abstractmethod
    def _add(self, rank: int, amount: int) -> int:
        """Returns the sum, once other ranks can see it."""

    def begin(self, rank: int, peer: int) -> list[int]:
        """Returns the circle from ``rank`` on, or nothing. ``rank`` must not have sent anything yet."""
        self._add(rank, peer + 1)
        chain = [rank, peer]
        while chain[-1] >= 0 and chain[-1] not in chain[:-1]:
            chain.append(self._add(chain[-1], 0) - 1)
        if chain[-1] != rank or len(chain) == 3:  # two ranks that wait for each other meet
            return []
        links = reversed(list(itertools.pairwise(chain[1:-1])))
        return chain[:-1] if all(self._add(waiting, 0) == awaited + 1 for waiting, awaited in links) else []

    def end(self, rank: int, peer: int) -> None:
        self._add(rank, -peer - 1)


class SharedWaits(Waits):
    def __init__(self, words: Array) -> None:
        self._words = words

    def _add(self, rank: int, amount: int) -> int:
        if amount:  # only a rank itself writes its word
            self._words[rank] += amount
        return int(self._words[rank])


class StoredWaits(Waits):
    """In the key-value store. Once that has ended with rank 0, nobody seems to wait, and only the timeout is left."""

    def __init__(self, store: Any, master: network.Address) -> None:
        self._store, self._idle = store, network.connect(master, 10)
        """A connection on which nothing is said. It shows the store's end, of which torch would print a backtrace."""
        weakref.finalize(self, self._idle.close)

    def _add(self, rank: int, amount: int) -> int:
        with contextlib.suppress(RuntimeError, ValueError):
            if not select.select([self._idle], [], [], 0)[0]:
                return int(self._store.add(f"waits/{rank}", amount))
        return 0
