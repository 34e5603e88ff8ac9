"""The transport between GPUs: torch.distributed's NCCL."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from abreast.core.errors import BackendError
from abreast.core.notices import notice
from abreast.core.sizes import MIB, format_size, round_up
from abreast.distributed.network import chosen_interface, interface_of
from abreast.distributed.transport import Transport, torch_distributed

INTERFACE = "NCCL_SOCKET_IFNAME"
_SHM_BYTES = 64 * MIB
"""For each rank of a host."""


def shared_memory_fault(local_size: int) -> tuple[str, str] | None:
    """What is wrong with /dev/shm for this many ranks of one host, and the fix."""
    with contextlib.suppress(OSError):
        free, needed = shutil.disk_usage("/dev/shm").free, local_size * _SHM_BYTES
        if local_size > 1 and free < needed:
            return (
                f"/dev/shm has {format_size(free)} free and NCCL may need {format_size(needed)}, so it does without, "
                "which can be slower.",
                "Give Docker --shm-size=1g, or a Kubernetes pod an emptyDir with medium: Memory.",
            )
    return None


def prepare_environment(host: str, local_size: int) -> None:
    """Keeps NCCL on the interface that is known to work, and off a /dev/shm that is too small for it."""
    if not chosen_interface(INTERFACE) and (interface := interface_of(host)):
        os.environ[INTERFACE] = f"={interface}"
    if "NCCL_SHM_DISABLE" not in os.environ and (fault := shared_memory_fault(local_size)):
        os.environ["NCCL_SHM_DISABLE"] = "1"
        notice(*fault)


def nccl_group(store: Any, name: str, rank: int, size: int, timeout: float) -> Any:
    dist = torch_distributed()
    if not dist.is_nccl_available():
        raise BackendError("This build of torch has no NCCL, which joins the GPUs. Install one for CUDA or ROCm.")
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=timeout)
    return dist.ProcessGroupNCCL(dist.PrefixStore(f"nccl/{name}", store), rank, size, options)


class Nccl(Transport):
    """Carries tensors that stay on their device. Its all-gather takes one size, so pieces are padded and trimmed."""

    name = "NCCL"
    advice = "Set NCCL_P2P_DISABLE=1, or turn off PCIe ACS and the IOMMU, which can break copies between GPUs."

    def __init__(self, group: Any) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group

    def _gather(self, piece: Any, sizes: Sequence[int], root: int | None) -> list[Any]:
        longest = round_up(max(1, *sizes), 16)  # so that each piece can be viewed as any type
        padded = piece
        if len(piece) < longest:
            padded = piece.new_empty(longest)
            padded[: len(piece)] = piece
        pieces = piece.new_empty(self.size * longest)
        self._group._allgather_base(pieces, padded).wait()
        return [pieces[rank * longest :][:size] for rank, size in enumerate(sizes)]

    def exchange(self, pieces: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        import torch

        arrived, options = pieces[0].new_empty(sum(sizes)), torch_distributed().AllToAllOptions()
        self._group.alltoall_base(arrived, torch.cat(list(pieces)), list(sizes), list(map(len, pieces)), options).wait()
        return list(arrived.split(list(sizes)))

    def _broadcast(self, buffer: Any, root: int) -> None:
        options = torch_distributed().BroadcastOptions()
        options.rootRank = root
        self._group.broadcast([buffer], options).wait()

    def all_reduce(self, tensor: Any) -> None:
        self.progress += 1
        self._group.allreduce([tensor]).wait()
        self.progress += 1
