"""The transport between hosts: torch.distributed's gloo. It leaves torch's default process group alone."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from abreast.core.errors import one_line
from abreast.core.step import Array
from abreast.distributed.network import chosen_interface
from abreast.distributed.transport import HostTransport, PeerLost, torch_distributed

INTERFACE = "GLOO_SOCKET_IFNAME"


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads started here do not push a running one off its core when they wake.

    gloo's network thread spins on a lock that the sender holds. Taking the sender's core costs a time slice a gather.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class Gloo(HostTransport):
    name = "gloo"
    advice = f"Check the network between the hosts, or choose another interface with {INTERFACE}."

    def __init__(self, store: Any, rank: int, size: int, host: str, timeout: float) -> None:
        """``host`` is this rank's address. Left to itself, gloo takes whatever the host's name resolves to."""
        super().__init__(rank, size, timeout)
        dist = torch_distributed()
        import torch

        self._tensor = torch.from_numpy
        interface, kind = chosen_interface(INTERFACE), dist.ProcessGroupGloo
        options = kind._Options()
        options._timeout = timedelta(seconds=timeout)
        where = {"interface": interface.split(",")[0]} if interface else {"hostname": host}
        try:
            with _batch_scheduling():
                options._devices = [kind.create_device(**where)]
            self._group = kind(dist.PrefixStore("gloo", store), rank, size, options)
        except RuntimeError as error:
            raise PeerLost(
                f"rank {rank} could not connect to the other ranks from {interface or host} ({one_line(error, 200)}). "
                f"Open all TCP ports between the hosts, or set {INTERFACE} to the interface that joins them."
            ) from None

    def _swap(self, piece: Array, readers: Sequence[int], arrivals: Mapping[int, Array]) -> None:
        began, peer, works = time.monotonic(), 0, []
        outgoing = [self._tensor(piece if piece.flags.writeable else piece.copy())]
        try:
            for peer, buffer in arrivals.items():
                works.append((peer, self._group.recv([self._tensor(buffer)], peer, 0)))
            for peer in readers:
                works.append((peer, self._group.send(outgoing, peer, 0)))
            for peer, work in works:  # noqa: B007
                work.wait()
        except RuntimeError:
            raise (self._late([peer]) if time.monotonic() - began >= self.timeout else self._gone(peer)) from None
