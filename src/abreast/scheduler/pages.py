"""The cache's pages: who holds each, and which can be found again by their contents."""

from collections import OrderedDict

from abreast.core.step import NULL_PAGE, Array


class PagePool:
    """A page that nobody holds keeps its name, and so can be found, until a blank one is needed and none is left."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.holders: dict[int, int] = {}
        self.names: dict[int, bytes] = {}
        self.scores: dict[int, Array] = {}
        """The logprob records of a named page's tokens, if a prompt was scored there."""
        self._by_name: dict[bytes, int] = {}
        self._untouched = NULL_PAGE + 1
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Named pages without a holder, in the order of eviction."""

    @property
    def free(self) -> int:
        return self.count - 1 - len(self.holders)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._untouched < self.count:
            page, self._untouched = self._untouched, self._untouched + 1
        else:
            page = next(iter(self._idle))
            self.forget(page)
            self._blank.pop()
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1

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
        if name not in self._by_name and page not in self.names:
            self._by_name[name], self.names[page] = page, name

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def forget(self, page: int) -> None:
        if page in self.names:
            del self._by_name[self.names.pop(page)]
            self.scores.pop(page, None)
            if page in self._idle:
                del self._idle[page]
                self._blank.append(page)

    def forget_all(self) -> None:
        for page in list(self.names):
            self.forget(page)

    def audit(self) -> None:
        places = [*self.holders, *self._blank, *self._idle]
        assert sorted(places) == list(range(NULL_PAGE + 1, self._untouched)), "a page is lost, or in two places"
        assert self._untouched <= self.count
        assert self._by_name == {name: page for page, name in self.names.items()}
        assert self._idle.keys() == self.names.keys() - self.holders.keys()
        assert self.scores.keys() <= self.names.keys()
