"""Findings about the machine. The engine acts on the same readings. What stops a start is found by trying it."""

import importlib.machinery
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from abreast import __version__
from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cuda import toolchain
from abreast.core.errors import ConfigError, one_line
from abreast.core.sizes import format_size
from abreast.distributed import gloo, nccl, network
from abreast.doctor.findings import Finding, failure
from abreast.options.config import EngineConfig
from abreast.system import gpus, host
from abreast.system.children import PACKAGE

_LIBRARIES = ("torch", "triton", "numpy", "numba", "llvmlite", "tokenizers", "ray")


def examine(config: EngineConfig) -> Iterator[Finding]:
    on_gpus = config.backend != "cpu" and config.device != "cpu"
    yield from _package()
    yield _cpu(config)
    ram = host.memory()
    yield Finding("memory", "ok", f"{format_size(ram.free)} of {format_size(ram.total)} is free in {ram.name}.")
    yield _gpus(on_gpus)
    on_gpus = on_gpus and gpus.count_gpus() > 0
    yield _compiler(on_gpus and config.tuned_kernels)
    with_nccl = on_gpus and config.world_size > 1
    yield _shared_memory(config.data_parallel_size * config.world_size // config.nnodes if with_nccl else 0)
    yield from _network()


def _package() -> Iterator[Finding]:
    python = f"Python {platform.python_version()} ({sys.executable})"
    yield Finding("package", "ok", f"Abreast {__version__} runs from {PACKAGE}, under {python}.")
    folders = dict.fromkeys(os.path.abspath(entry) for entry in ("", *sys.path))
    for name, places in (("abreast", folders), *((library, [os.getcwd()]) for library in _LIBRARIES)):
        for folder in places:
            spec = importlib.machinery.PathFinder.find_spec(name, [folder])
            if spec is None or spec.origin is None:  # a plain folder loses to any real package
                continue
            found = Path(spec.origin).resolve()
            found = found.parent if spec.submodule_search_locations else found
            if found == PACKAGE:
                break
            if name == "abreast" or not folder.endswith("-packages"):
                problem = f"A script that is run from here would import {found} in place of the real {name}."
                yield Finding("package", "warning", problem, "Rename or delete it, or work in another folder.")


def _cpu(config: EngineConfig) -> Finding:
    cores, threads = len(host.cores()), host.default_threads()
    quota = f", and the cgroup's quota {threads}" if threads < cores else ""
    detail = f"Affinity allows {cores} core{'s' if cores > 1 else ''}{quota}"
    try:
        target = Target.host()
    except (ImportError, OSError) as error:
        fix = "Reinstall numba and llvmlite."
        return Finding("cpu", "warning", f"llvmlite cannot be loaded ({one_line(error)}).", fix)
    detail = f"{platform.machine()} {target.name}, with {target.label}. {detail}."
    if (config.num_threads or 0) > threads:
        return Finding("cpu", "warning", f"{detail} More threads only wait for each other.", "Leave out num_threads.")
    if target.x86 and not target.has("avx2"):
        fix = "In a virtual machine, pass the host's CPU type through; and leave NUMBA_CPU_NAME unset."
        return Finding("cpu", "warning", f"{detail} Without AVX2 the kernels are several times slower.", fix)
    return Finding("cpu", "ok", detail)


def _gpus(wanted: bool) -> Finding:
    if not wanted:
        return Finding("gpu", "ok", "The options ask for the CPU.")
    if unused := gpus.unused_gpu():
        return Finding("gpu", "warning", *unused)
    if not (count := gpus.count_gpus()):
        return Finding("gpu", "ok", "There is no NVIDIA or AMD GPU to use.")
    from abreast.backends.cuda.faults import versions
    from abreast.backends.torch.device import gpu_name

    gpu, torch = gpus.installed_gpu(), sys.modules["torch"]
    names = ", ".join(gpu_name(torch.device("cuda", index)) for index in range(count))
    toolchain.triton_fault()  # imports it, for its version
    return Finding("gpu", "ok", f"{names}, with {f'driver {gpu.driver}, ' if gpu and gpu.driver else ''}{versions()}.")


def _compiler(needed: bool) -> Finding:
    if fault := toolchain.compiler_fault():
        return Finding("compiler", "warning", *fault) if needed else Finding("compiler", "ok", "None is needed.")
    return Finding("compiler", "ok", "Triton has the C compiler and the Python headers that it needs on a GPU.")


def _shared_memory(ranks: int) -> Finding:
    if fault := nccl.shared_memory_fault(ranks):
        return Finding("/dev/shm", "warning", *fault)
    there = os.path.isdir("/dev/shm")
    free = f"{format_size(shutil.disk_usage('/dev/shm').free)} is free" if there else "There is none"
    return Finding("/dev/shm", "ok", f"{free}. Only ranks on several GPUs of one host use it.")


def _network() -> Iterator[Finding]:
    listed = ", ".join(f"{name} ({addresses[0]})" for name, addresses in network.interfaces().items() if addresses)
    yield Finding("network", "ok", f"The interfaces are {listed}." if listed else "No interface has an address.")
    for variable in (gloo.INTERFACE, nccl.INTERFACE):
        try:
            network.chosen_interface(variable)
        except ConfigError as error:  # ranks that need it will fail on it themselves
            yield failure("network", error)._replace(status="warning")
