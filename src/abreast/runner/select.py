"""Chooses the backend, and falls back, with a notice, when the tuned one cannot be trusted."""

import importlib
import os
import sys

from abreast.backends.base import Backend
from abreast.backends.cpu.backend import CpuBackend
from abreast.backends.cpu.probe import probe
from abreast.backends.cpu.target import PORTABLE, Target
from abreast.core import host
from abreast.core.config import EngineConfig
from abreast.core.errors import BackendError, ConfigError, one_line
from abreast.core.notices import notice
from abreast.runner.model import Model

_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_REINSTALL = "Run `pip install --force-reinstall numba llvmlite` to restore the fast kernels."


def select_backend(config: EngineConfig, model: Model) -> Backend:
    device = config.device
    if device == "auto":
        device = "cuda" if config.backend != "cpu" and _torch_sees_gpu() else "cpu"
    if config.backend == "cpu" and device != "cpu":
        raise ConfigError(f"backend='cpu' cannot run on device={device!r}. Leave out one of the two.")
    if config.backend == "torch" or device != "cpu":
        return _torch_backend(config, model, device)
    try:
        backend = _cpu_backend(config, model)
    except BackendError as error:
        if config.backend == "cpu" or not _torch_works():
            raise BackendError(f"The cpu backend cannot start: {error}. {_REINSTALL}") from None
        notice(
            f"the cpu backend is off, and torch runs instead, slower and without the same bits: {error}. {_REINSTALL}"
        )
        return _torch_backend(config, model, device)
    if config.dtype != "auto":
        notice("dtype has no effect: the cpu backend keeps weights as they are stored, and computes in float32.")
    return backend


def _cpu_backend(config: EngineConfig, model: Model) -> Backend:
    try:
        target = Target.host()
    except (ImportError, OSError) as error:
        raise BackendError(f"llvmlite cannot be loaded ({one_line(error)})") from None
    try:
        return _proved(config, model, target)
    except BackendError as error:
        if target == PORTABLE:
            raise
        backend = _proved(config, model, PORTABLE)
        notice(f"portable kernels run instead of the tuned ones, and are slower: {error}. {_REINSTALL}")
        return backend


def _proved(config: EngineConfig, model: Model, target: Target) -> Backend:
    threads = config.num_threads or host.default_threads()
    backend = CpuBackend(model.program, model.source, model.sampleable, threads, target)
    for dtype in {model.source.dtype(weight) for weight in model.program.weights() if len(weight.shape) == 2}:
        probe(target, dtype)
    return backend


def _torch_backend(config: EngineConfig, model: Model, device: str) -> Backend:
    try:
        from abreast.backends.torch.backend import TorchBackend
    except (ImportError, OSError) as error:
        raise BackendError(
            f"{'backend=torch' if device == 'cpu' else f'device={device}'} needs PyTorch, which cannot be imported "
            f"({one_line(error)}). Run `pip install torch`, or leave out backend and device to run on the CPU."
        ) from None
    return TorchBackend(model.program, model.source, model.sampleable, device, config.dtype, config.num_threads)


def _torch_works() -> bool:
    try:
        importlib.import_module("torch")
    except (ImportError, OSError):
        return False
    return True


def _torch_sees_gpu() -> bool:
    """Importing torch takes seconds, so it is asked only on a machine that may have a card."""
    possible = "torch" in sys.modules or sys.platform == "win32" or any(map(os.path.exists, _GPU_FILES))
    return possible and _torch_works() and bool(sys.modules["torch"].cuda.is_available())
