"""How ranks find each other and get a transport, in the engine and in users' scripts alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

from abreast.core.errors import CollectiveError, one_line
from abreast.distributed import gloo, nccl, network
from abreast.distributed.shared import SharedMemory
from abreast.distributed.transport import HostTransport, PeerLost, Transport, name_ranks, torch_distributed
from abreast.system.polling import attempts


@dataclass
class Rendezvous:
    """Ranks that inherit a segment of shared memory meet there. Others meet at torch.distributed's key-value store."""

    rank: int
    size: int
    timeout: float
    """Seconds that a transport waits for another rank."""
    segment: int | None
    address: str = network.LOOPBACK
    """Where the other ranks reach this one."""
    store: Any = None

    def host_store(self, address: network.Address, timeout: float) -> None:
        """Listens on that address alone, where torch would listen on all. Port 0 takes a free one: ``store.port``."""
        dist, listener = torch_distributed(), network.listen(address)
        port = listener.getsockname()[1]
        options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
        self.store = dist.TCPStore(address[0], port, is_master=True, timeout=timedelta(seconds=timeout), **options)

    def join_store(self, address: network.Address, timeout: float) -> None:
        dist = torch_distributed()
        try:
            network.connect(address, timeout).close()
        except OSError as error:
            raise PeerLost(
                f"rank 0 could not be reached at {network.show(address)} within {timeout:g} s ({one_line(error)}). "
                "Check that it runs, that this is its address, and that no firewall blocks the port."
            ) from None
        self.store = dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=timeout))

    def wait_for_all(self, timeout: float) -> None:
        """Names the ranks that are missing, which torch's own wait does not.

        If ``address`` is loopback and other ranks come from elsewhere, it becomes one that they can reach.
        """
        store, missing = self.store, list(range(self.size))
        try:
            if store.add(f"taken/{self.rank}", 1) > 1:
                raise CollectiveError(f"Two processes are both rank {self.rank}. Give each host its own --node-rank.")
            store.set(f"address/{self.rank}", self.address)
            store.set(f"size/{self.rank}", str(self.size))
            for _ in attempts(timeout, 0.02):
                if not (missing := [rank for rank in missing if not self._has_joined(rank)]):
                    addresses = [store.get(f"address/{rank}").decode() for rank in range(self.size)]
                    remote = [each for each in addresses if not ip_address(each).is_loopback]
                    if remote and self.address not in remote:
                        self.address = network.address_towards(remote[0])
                    return
        except CollectiveError:
            raise
        except RuntimeError:  # the store ended with rank 0
            missing = missing or [0]
        raise PeerLost(
            f"{name_ranks(missing)} of {self.size} did not join within {timeout:g} s. Start the same command on every "
            "host, each with its own --node-rank, and see whether those ranks failed."
        )

    def _has_joined(self, rank: int) -> bool:
        if not self.store.check([f"size/{rank}"]):
            return False
        if (theirs := int(self.store.get(f"size/{rank}"))) != self.size:
            raise CollectiveError(
                f"Rank {rank} expects {theirs} ranks, and this one {self.size}. Use the same --nnodes and "
                "--nproc-per-node on every host."
            )
        return True

    def host_transport(self) -> HostTransport:
        if self.size == 1:
            return HostTransport(0, 1, self.timeout)
        if self.segment is not None:
            return SharedMemory(self.segment, self.rank, self.size, self.timeout)
        return gloo.Gloo(self.store, self.rank, self.size, self.address, self.timeout)

    def gpu_transport(self, members: Sequence[int]) -> Transport:
        """Between these ranks, each on torch's current device."""
        rank, size = members.index(self.rank), len(members)
        return nccl.Nccl(nccl.nccl_group(self.store, str(members), rank, size, self.timeout))
