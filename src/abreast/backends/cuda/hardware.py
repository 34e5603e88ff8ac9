"""Reads what kernels need to know of a GPU."""

import torch

from abreast.backends.cuda.abi import Tiling

ELSEWHERE = {"processors": 4, "shared": 99 << 10, "tensor_cores": True, "ptx": False}
"""What a device that is no GPU stands for, as under Triton's interpreter."""


def tiling_for(device: torch.device, fixed: bool, itemsize: int) -> Tiling:
    if device.type != "cuda":
        return Tiling(fixed, itemsize, **ELSEWHERE)  # type: ignore[arg-type]
    gpu, nvidia = torch.cuda.get_device_properties(device), not torch.version.hip
    older = nvidia and gpu.major < 8  # Triton has not used their tensor cores since 3.3
    shared = 64 << 10 if older or not nvidia else 99 << 10
    return Tiling(fixed, itemsize, gpu.multi_processor_count, shared, not older, nvidia)
