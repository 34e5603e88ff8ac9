"""Chooses a replica for each request: the one that has most of its prompt cached, as far as the loads allow."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from abreast.core.step import PAGE
from abreast.engine.request import Request

_USUAL_REPLY = 256
"""Most replies end long before their ``max_tokens``."""
_EXCESS_COST = 0.5
"""What a token of load above a replica's fair share costs, where a prompt token that must be computed costs 1."""


def load_of(request: Request) -> int:
    """In tokens."""
    return request.prompt_length + request.width * min(request.max_tokens, _USUAL_REPLY)


class Router:
    """It remembers the pages that it has sent to each replica, which includes those that are yet to be computed."""

    def __init__(self, replicas: int, pages: int) -> None:
        """``pages`` is how many a replica's prefix cache holds."""
        self.places: dict[Request, int] = {}
        self.loads = [0] * replicas
        self._pages = pages
        self._names: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(replicas)]

    def route(self, requests: Iterable[Request], among: Sequence[int]) -> dict[int, list[Request]]:
        """The fair share counts all of these requests, so those with a prefix in common fill one replica first."""
        loads = {request: load_of(request) for request in requests}
        share = (sum(loads.values()) + sum(self.loads[replica] for replica in among)) / len(among)
        routed: dict[int, list[Request]] = {}
        for request, load in loads.items():
            first = request.sequences[0]
            names = list(first.page_names(0, len(first.tokens))) if self._pages else []
            *_, replica = min((self._cost(it, names, load - share), self.loads[it], it) for it in among)
            self._remember(replica, names)
            self.places[request] = replica
            self.loads[replica] += load
            routed.setdefault(replica, []).append(request)
        return routed

    def _cost(self, replica: int, names: list[bytes], beyond_share: float) -> float:
        hits = sum(1 for _ in itertools.takewhile(self._names[replica].__contains__, names))
        return PAGE * (len(names) - hits) + _EXCESS_COST * max(0, self.loads[replica] + beyond_share)

    def _remember(self, replica: int, names: list[bytes]) -> None:
        """The start of a prefix is forgotten last, as in the prefix cache."""
        known = self._names[replica]
        for name in reversed(names):
            known[name] = None
            known.move_to_end(name)
        while len(known) > self._pages:
            known.popitem(last=False)

    def remove(self, request: Request) -> None:
        if (replica := self.places.pop(request, None)) is not None:
            self.loads[replica] -= load_of(request)

    def forget(self, replica: int) -> None:
        self._names[replica].clear()
