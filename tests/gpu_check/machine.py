"""The first check: what this machine is, and whether torch can use its GPU."""

import contextlib
import importlib.metadata
import platform
import subprocess

import torch

import abreast
from abreast.backends.cuda.toolchain import triton_fault
from abreast.backends.torch.device import gpu_name, open_device
from abreast.core.sizes import GIB
from abreast.system import host
from abreast.system.children import package_digest

from gpu_check.suites import TESTS


def _first_line(*command):
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True, cwd=TESTS)
        return done.stdout.partition("\n")[0]
    return None


def describe(trial):
    versions = {"abreast": abreast.__version__, "source": package_digest(), "python": platform.python_version()}
    versions |= {"commit": _first_line("git", "rev-parse", "--short", "HEAD"), "torch": torch.__version__}
    for name in ("triton", "numpy", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    versions |= {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    versions["driver"] = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    trial.record(versions=versions, system=f"{platform.system()} {platform.machine()}", cores=len(host.cores()))
    device = open_device(trial.device)
    assert not (fault := triton_fault()), " ".join(fault)
    if trial.rehearsal:
        trial.record(gpu="none", gpus=0, bfloat16=False, free_gib=64)
        return
    gpu, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
    trial.record(gpu=gpu_name(device), gpus=torch.cuda.device_count(), processors=gpu.multi_processor_count)
    trial.record(bfloat16=bool(torch.version.hip or gpu.major >= 8), gib=round(total / GIB, 1))
    trial.record(free_gib=round(free / GIB, 1))
