"""Reads what kernels need to know of a GPU."""

import torch

from abreast.backends.cuda.abi import Tiling


def tiling_for(device: torch.device, fixed: bool, itemsize: int) -> Tiling:
    if device.type != "cuda":  # Triton's interpreter, which is quicker with large tiles
        return Tiling(fixed, itemsize, processors=4, shared=99 << 10, scalar=False, ptx=False)
    gpu = torch.cuda.get_device_properties(device)
    return tiling_of_gpu(None if torch.version.hip else gpu.major, gpu.multi_processor_count, fixed, itemsize)


def tiling_of_gpu(major: int | None, processors: int, fixed: bool, itemsize: int) -> Tiling:
    """``major`` is that of NVIDIA's compute capability. Before Ampere's 8, Triton uses no tensor cores since 3.3."""
    shared = 99 << 10 if major and major >= 8 else 64 << 10
    scalar = major is not None and (major < 8 or itemsize == 4)
    return Tiling(fixed, itemsize, processors, shared, scalar, ptx=major is not None)
