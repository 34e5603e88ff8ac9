"""The key-value store through which torch.distributed's ranks find each other."""

import time
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

from abreast.core.errors import BackendError, CollectiveError, one_line
from abreast.distributed import network
from abreast.distributed.network import Address
from abreast.distributed.transport import PeerLost, name_ranks


def torch_distributed() -> Any:
    try:
        import torch.distributed
    except (ImportError, OSError) as error:
        raise BackendError(
            f"Ranks on several hosts, or under Ray, exchange through PyTorch, which cannot be imported "
            f"({one_line(error)}). Run `pip install 'abreast[cluster]'` on every host."
        ) from None
    if not torch.distributed.is_available():
        raise BackendError("This build of torch has no torch.distributed. Install one from pytorch.org.")
    return torch.distributed


def host_store(address: Address, timeout: float) -> Any:
    """On that address alone, where torch would listen on all. Port 0 takes a free one: see ``store.port``."""
    dist, listener = torch_distributed(), network.listen(address)
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
    return dist.TCPStore(address[0], port, is_master=True, timeout=timedelta(seconds=timeout), **options)


def join_store(address: Address, timeout: float) -> Any:
    dist = torch_distributed()
    try:
        network.connect(address, timeout).close()
    except OSError as error:
        raise PeerLost(
            f"rank 0 could not be reached at {network.show(address)} within {timeout:g} s ({one_line(error)}). "
            "Check that it runs, that this is its address, and that no firewall blocks the port."
        ) from None
    return dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=timeout))


def roll_call(store: Any, rank: int, size: int, own: str, timeout: float) -> str:
    """Waits for every rank, since torch's own wait does not say who is missing. Returns this rank's address.

    That is ``own``, unless that is loopback and other ranks come from elsewhere.
    """
    missing, deadline = list(range(size)), time.monotonic() + timeout
    try:
        if store.add(f"taken/{rank}", 1) > 1:
            raise CollectiveError(f"Two processes are both rank {rank}. Give each host its own --node-rank.")
        store.set(f"address/{rank}", own)
        store.set(f"size/{rank}", str(size))
        while missing := [other for other in missing if not _has_come(store, other, size)]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        else:
            addresses = (store.get(f"address/{other}").decode() for other in range(size))
            abroad = next((each for each in addresses if not ip_address(each).is_loopback), own)
            return network.address_towards(abroad) if ip_address(own).is_loopback else own
    except CollectiveError:
        raise
    except RuntimeError:  # the store went with rank 0
        missing = missing or [0]
    raise PeerLost(
        f"{name_ranks(missing)} of {size} did not join within {timeout:g} s. Start the same command on every host, "
        "each with its own --node-rank, and see whether those ranks failed."
    )


def _has_come(store: Any, rank: int, size: int) -> bool:
    if not store.check([f"size/{rank}"]):
        return False
    if (theirs := int(store.get(f"size/{rank}"))) != size:
        raise CollectiveError(
            f"Rank {rank} expects {theirs} ranks, and this one {size}. Use the same --nnodes and --nproc-per-node on "
            "every host."
        )
    return True
