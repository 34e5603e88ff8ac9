"""Explains a failure on a GPU. Only a real shortage is blamed on memory."""

import contextlib
import sys

import torch

from abreast.backends.torch.device import gpu_name, out_of_memory
from abreast.core.errors import AbreastError, BackendError, MemoryPlanError, one_line
from abreast.core.sizes import format_size
from abreast.program.stages import Stage
from abreast.system.host import Memory

OTHER_BUILD = "Try another dtype, or install the newest torch that supports the GPU."


def gpu_memory(device: torch.device) -> Memory | None:
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return Memory(total, free + idle, f"the memory of {device}")


def versions() -> str:
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda or 'none'}"
    return f"torch {torch.__version__}, {runtime}, Triton {getattr(sys.modules.get('triton'), '__version__', 'none')}"


def describe(stage: Stage, rows: int) -> str:
    names = " + ".join(type(op).__name__ for op in stage)
    values = ", ".join(f"[{rows * value.depth}, {value.width}]" for value in stage[0].inputs)
    matrices = [it for op in stage for it in op.weights[:1] if it.is_matrix]
    shapes = [f"[{len(it.rows)}, {it.columns}]" for it in matrices]
    weights = f" by {', '.join(shapes)} ({matrices[0].name})" if shapes else ""
    return f"{names} of {values}{weights}" if values else names + weights


def cause(error: BaseException) -> str:
    """A compiler's message begins with the source, and ends with the reason."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    text = lines[-1] if type(error).__name__ == "CompilationError" else lines[0]
    return f"{type(error).__name__}: {one_line(text, 200)}" if text else type(error).__name__


def explain(error: BaseException, doing: str, device: torch.device, dtype: str, fix: str = OTHER_BUILD) -> AbreastError:
    if isinstance(error, AbreastError):
        return error
    name, free = str(device), ""
    with contextlib.suppress(Exception):  # after some faults, a GPU answers nothing
        name = gpu_name(device)
        if memory := gpu_memory(device):
            ours = format_size(torch.cuda.memory_reserved(device))
            free = f" {format_size(memory.free)} of its {format_size(memory.total)} is free, and Abreast holds {ours}."
    if out_of_memory(error):
        return MemoryPlanError(
            f"{name} ran out of memory in {doing}.{free} If another program has taken memory since the plan was made, "
            "end it; otherwise lower gpu_memory_utilization or max_num_batched_tokens."
        )
    return BackendError(
        f"{doing[0].upper()}{doing[1:]} failed in {dtype} on {name}, with {versions()} "
        f"({cause(error)}). This is not a shortage of memory.{free} {fix}"
    )
