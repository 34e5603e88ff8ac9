"""How bytes pass between ranks: the same piece to all of them, or a piece of its own to each."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from abreast.core.errors import BackendError, CollectiveError, one_line
from abreast.core.step import Array


class PeerLost(CollectiveError):
    """Another rank has gone, or is late. The fault lies with it, and the transport cannot be used again."""


class Transport(ABC):
    name: str
    advice = "Check the host's memory and load."
    """What to try if a test all-gather hangs, or gives wrong bytes."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.progress = 0
        """Counts up on entering and on leaving a gather, so it is odd while this rank waits for others."""

    def gather(self, piece: Any, sizes: Sequence[int], root: int | None = None) -> list[Any]:
        """Every rank's piece, flat bytes of the given sizes. With a ``root``, the other ranks get an empty list."""
        self.progress += 1
        pieces = self._gather(piece, sizes, root)
        self.progress += 1
        return pieces if root in (None, self.rank) else []

    def broadcast(self, buffer: Any, root: int) -> None:
        """Fills the other ranks' flat bytes with the root's."""
        self.progress += 1
        self._broadcast(buffer, root)
        self.progress += 1

    def all_reduce(self, tensor: Any) -> None:
        """Sums a contiguous tensor in place. Only a transport between devices does so itself."""
        raise NotImplementedError

    @abstractmethod
    def _gather(self, piece: Any, sizes: Sequence[int], root: int | None) -> list[Any]: ...

    @abstractmethod
    def exchange(self, pieces: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        """Sends each rank its own piece, and returns those that came, of the given sizes. Any may be empty."""

    @abstractmethod
    def _broadcast(self, buffer: Any, root: int) -> None: ...


class HostTransport(Transport):
    """Carries NumPy arrays from each rank straight to each other. So sizes may differ, and subgroups cost nothing."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size)
        self.timeout = timeout
        self.members: Sequence[int] = range(size)
        """Each rank's number in the world."""

    def among(self, ranks: Sequence[int]) -> "HostTransport":
        part = copy.copy(self)
        part.rank, part.size, part.members = ranks.index(self.rank), len(ranks), [self.members[rank] for rank in ranks]
        return part

    def _gather(self, piece: Array, sizes: Sequence[int], root: int | None) -> list[Any]:
        others = [rank for rank in range(self.size) if rank != self.rank]
        wanted = root in (None, self.rank)
        pieces = [np.empty(size if wanted and rank != self.rank else 0, np.uint8) for rank, size in enumerate(sizes)]
        pieces[self.rank] = piece
        readers = [self.members[rank] for rank in others if len(piece) and root in (None, rank)]
        self._swap(piece, readers, {self.members[rank]: pieces[rank] for rank in others if len(pieces[rank])})
        return pieces

    def exchange(self, pieces: Sequence[Array], sizes: Sequence[int]) -> list[Any]:
        """In rounds, in each of which every rank sends to the one that is so many places after it."""
        arrived = [pieces[rank] if rank == self.rank else np.empty(size, np.uint8) for rank, size in enumerate(sizes)]
        for shift in range(1, self.size):
            reader, sender = (self.rank + shift) % self.size, (self.rank - shift) % self.size
            readers = [self.members[reader]] if len(pieces[reader]) else []
            self._swap(pieces[reader], readers, {self.members[sender]: arrived[sender]} if sizes[sender] else {})
        return arrived

    def _broadcast(self, buffer: Array, root: int) -> None:
        if self.rank == root:
            self._swap(buffer, [member for rank, member in enumerate(self.members) if rank != root], {})
        else:
            self._swap(buffer[:0], [], {self.members[root]: buffer})

    def _swap(self, piece: Array, readers: Sequence[int], arrivals: Mapping[int, Array]) -> None:
        """Sends the piece to the readers, and fills the arrivals. Ranks are numbered as in the world."""
        assert not readers and not arrivals, "this class itself serves only a world of one rank"

    def _gone(self, rank: int) -> PeerLost:
        return PeerLost(f"rank {rank} has ended, or its connection broke. Its own output says why.")

    def _late(self, ranks: Sequence[int]) -> PeerLost:
        return PeerLost(
            f"{name_ranks(ranks)} did not come within {self.timeout:g} s. Every rank of a group must make the same "
            "calls. If the wait is expected, raise the timeout."
        )


def torch_distributed() -> Any:
    try:
        import torch.distributed
    except (ImportError, OSError) as error:
        raise BackendError(
            "Ranks on several hosts, under Ray or on the torch backend exchange through PyTorch, which cannot be "
            f"imported ({one_line(error)}). Run `pip install 'abreast[cluster]'` on every host."
        ) from None
    if not torch.distributed.is_available():
        raise BackendError("This build of torch has no torch.distributed. Install one from pytorch.org.")
    return torch.distributed


def name_ranks(ranks: Sequence[int], noun: str = "rank") -> str:
    if len(ranks) > 3 and list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"{noun}s {ranks[0]} to {ranks[-1]}"
    *some, last = map(str, ranks)
    return f"{noun}s {', '.join(some)} and {last}" if some else f"{noun} {last}"
