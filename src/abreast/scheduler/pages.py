"""One group's pages of the KV cache: how many sequences hold each, and which can be found again by their contents.

The slots of recurrent state are such a pool too.
"""

from collections import OrderedDict
from typing import Any

from abreast.core.step import NULL_PAGE, Array


class PagePool:
    """A page that nobody holds keeps its name, and so can be found, until a blank one is needed and none is left."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.holders: dict[int, int] = {}
        self.names: dict[int, bytes] = {}
        self.scores: dict[bytes, Array] = {}
        """By a page's name, the logprob records of its tokens, if a prompt was scored there."""
        self.by_name: dict[bytes, int] = {}
        self.unwritten: dict[int, Any] = {}
        """Named pages that another thread is to write to disk."""
        self._untouched = NULL_PAGE + 1
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Named pages without a holder, in the order of eviction."""

    @property
    def free(self) -> int:
        return self.count - 1 - len(self.holders)

    def take(self) -> int:
        if not self._blank and self._untouched < self.count:
            self._blank.append(self._untouched)
            self._untouched += 1
        elif not self._blank:
            self.forget(next(iter(self._idle)))
        return self.hold(self._blank.pop())

    def hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1
        return page

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page] == 0:
            del self.holders[page]
            if page in self.names:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def name(self, page: int, name: bytes) -> None:
        """The first page to get a name keeps it."""
        if name not in self.by_name and page not in self.names:
            self.by_name[name], self.names[page] = page, name

    def forget(self, page: int) -> None:
        if page in self.names:
            self.unwritten.pop(page, None)
            self.scores.pop(self.names[page], None)
            del self.by_name[self.names.pop(page)]
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)
