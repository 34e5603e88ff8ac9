"""The GPUs that torch sees, and why it does not see one that the machine has."""

import contextlib
import glob
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from abreast.core.errors import one_line

_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_AMD_FILE = "/dev/kfd"
_PCI = Path("/sys/bus/pci/devices")
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_LEAST_DRIVERS = {11: 450, 12: 525, 13: 580}
"""By CUDA's major version."""


class Gpu(NamedTuple):
    vendor: str
    name: str
    driver: str = ""
    """Empty if it is not known."""
    reachable: bool = True
    """False for one that is on the bus, with no driver that this process can open."""


def torch_fault() -> str | None:
    try:
        importlib.import_module("torch")
    except (ImportError, OSError) as error:
        return "is not installed" if getattr(error, "name", "") == "torch" else f"fails to import ({one_line(error)})"
    return None


def count_gpus() -> int:
    """Importing torch takes seconds, so it is asked only on a machine that may have a GPU."""
    possible = "torch" in sys.modules or sys.platform == "win32" or any(map(os.path.exists, _GPU_FILES))
    if not possible or torch_fault() or not sys.modules["torch"].cuda.is_available():
        return 0
    return int(sys.modules["torch"].cuda.device_count())


def installed_gpu() -> Gpu | None:
    """The first GPU of the machine, found without torch."""
    if tool := shutil.which("nvidia-smi"):
        with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError, ValueError):
            command = [tool, "--query-gpu=name,driver_version", "--format=csv,noheader"]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True)
            name, driver = done.stdout.decode(errors="replace").splitlines()[0].rsplit(", ", 1)
            return Gpu("NVIDIA", name, driver.strip())
    if glob.glob("/dev/nvidia[0-9]*") and not tool:
        return Gpu("NVIDIA", "an NVIDIA GPU")
    if os.path.exists(_AMD_FILE):
        return Gpu("AMD", "an AMD GPU", reachable=os.access(_AMD_FILE, os.R_OK | os.W_OK))
    for device in _PCI.glob("*"):
        with contextlib.suppress(OSError):
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return Gpu("NVIDIA", "an NVIDIA GPU", reachable=False)
    return None


def install_advice(gpu: Gpu | None = None) -> str:
    gpu = gpu or installed_gpu()
    if gpu and gpu.vendor == "AMD":
        return "Install torch for ROCm, as https://pytorch.org/get-started/locally shows."
    if gpu and (cuda := _newest_cuda(gpu)) and cuda < max(_LEAST_DRIVERS):
        return f"Install torch for CUDA {cuda}, as https://pytorch.org/get-started/locally shows, or update the driver."
    return "Install a build of torch for CUDA: on Linux, `pip install --upgrade --force-reinstall torch`."


def _newest_cuda(gpu: Gpu) -> int | None:
    if not (driver := re.match(r"\d+", gpu.driver)):
        return None
    return max((cuda for cuda, least in _LEAST_DRIVERS.items() if int(driver[0]) >= least), default=min(_LEAST_DRIVERS))


def unused_gpu() -> tuple[str, str] | None:
    """Why torch sees no GPU although the machine has one, and the fix. None too if the user has hidden them."""
    if any(os.environ.get(name) in ("", "-1") for name in _HIDING) or count_gpus() or not (gpu := installed_gpu()):
        return None
    has = f"This machine has {gpu.name}" + (f" (driver {gpu.driver})" if gpu.driver else "")
    if not gpu.reachable:
        fix = "Install or reload NVIDIA's driver; in Docker, add --gpus all."
        if gpu.vendor == "AMD":
            fix = "Add the user to the render and video groups."
        return f"{has}, but its driver cannot be reached.", fix
    if fault := torch_fault():
        return f"{has}, but torch {fault}.", install_advice(gpu)
    torch = sys.modules["torch"]
    built = "NVIDIA" if torch.version.cuda else "AMD" if torch.version.hip else None
    if built != gpu.vendor:
        kind = f"built for {built}'s GPUs" if built else "a CPU build"
        return f"{has}, but torch {torch.__version__} is {kind}.", install_advice(gpu)
    if built == "NVIDIA" and (newest := _newest_cuda(gpu)) and int(torch.version.cuda.split(".")[0]) > newest:
        return f"{has}, too old a driver for the CUDA {torch.version.cuda} of this torch.", install_advice(gpu)
    if hiding := [f"{name}={os.environ[name]}" for name in _HIDING if name in os.environ]:
        return f"{has}, but {' and '.join(hiding)} names none that is there.", "Correct or unset that."
    return f"{has}, but torch {torch.__version__} cannot open it.", "Restart the machine if its driver was updated."
