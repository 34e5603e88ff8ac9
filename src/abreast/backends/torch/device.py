"""Checks the device and chooses the number type."""

import numpy as np
import torch

from abreast.backends.torch.footprint import check_dtype
from abreast.core.errors import BackendError, ConfigError, MemoryPlanError, one_line
from abreast.core.step import Array
from abreast.program.program import Program
from abreast.system.gpus import install_advice, unused_gpu
from abreast.weights.source import STORAGE, WeightSource

_OLDEST_TORCH = "2.5"
"""Checked here and not by pip, which would replace a vendor's build with one that does not suit the GPU."""


def gpu_name(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} ({gpu.gcnArchName if torch.version.hip else f'sm_{gpu.major}{gpu.minor}'})"


def out_of_memory(error: BaseException) -> bool:
    said = any(words in str(error) for words in ("out of memory", "BLAS_STATUS_ALLOC_FAILED"))
    return said or isinstance(error, torch.OutOfMemoryError)


def open_device(name: str) -> torch.device:
    if torch.__version__ < _OLDEST_TORCH:  # which torch compares as versions
        raise BackendError(f"torch {torch.__version__} is older than {_OLDEST_TORCH}. {install_advice()}")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f"device must be auto, cpu, or a torch device such as cuda:0, not {name!r}.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        fix = "This torch is a CPU build: install one for CUDA"
        if torch.version.cuda or torch.version.hip:
            fix = "Check the driver and CUDA_VISIBLE_DEVICES"
        if unused := unused_gpu():
            fix = " ".join(unused).rstrip(".")
        raise BackendError(
            f"device={name!r} is not there: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs. "
            f"{fix}, or use device='cpu'."
        )
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # each kind of device fails in its own way
        if device.type == "cuda" and "no kernel image" in str(error):
            raise BackendError(
                f"torch {torch.__version__} has code for {', '.join(torch.cuda.get_arch_list())}, and none for "
                f"{gpu_name(device)}. Install a build that has, from pytorch.org, or use device='cpu'."
            ) from None
        if out_of_memory(error):
            raise MemoryPlanError(
                f"{name} has too little memory free even to start. End the programs that hold it (see nvidia-smi or "
                "rocm-smi), or choose another GPU with CUDA_VISIBLE_DEVICES."
            ) from None
        raise BackendError(
            f"torch {torch.__version__} cannot compute on {name!r} ({one_line(error, 160)}). Install a build of torch "
            "for that device, or use device='cpu'."
        ) from None
    return device


def stored_tensor(values: Array) -> torch.Tensor:
    """Of an array in one of the ``STORAGE`` types, which carry bfloat16 as its bits."""
    if values.dtype == STORAGE["bf16"]:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def choose_dtype(name: str, program: Program, source: WeightSource, device: torch.device) -> str:
    check_dtype(program, name)
    has_bfloat16 = device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device)[0] >= 8
    narrow = "float32" if program.overflows_float16 else "float16"
    if name == "bfloat16" and not has_bfloat16:
        raise BackendError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Use dtype={narrow!r}.")
    if name != "auto":
        return name
    if device.type == "cpu":
        return "float32"
    weights = (program.whole or program).weights()
    stored = next((dtype for dtype in map(source.dtype, weights) if dtype in STORAGE), "bf16")
    return "bfloat16" if has_bfloat16 and (stored != "f16" or program.overflows_float16) else narrow
