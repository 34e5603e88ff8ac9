"""Chooses the backend, and falls back, with a notice, when the tuned one cannot be trusted."""

from collections.abc import Callable
from typing import NamedTuple

from abreast.backends.base import Backend
from abreast.backends.cpu.backend import CpuBackend
from abreast.backends.cpu.compiler.target import PORTABLE, Target
from abreast.backends.cpu.probe import probe, probe_kernels
from abreast.backends.cpu.weights.fixed_point import FixedPoint, forms, method_of
from abreast.backends.cuda.toolchain import interpreted
from abreast.backends.cuda.wishes import Wishes
from abreast.core.errors import BackendError, ConfigError, one_line
from abreast.core.notices import notice
from abreast.distributed.transport import Transport
from abreast.options.config import EngineConfig
from abreast.program.program import Program
from abreast.system import host
from abreast.system.gpus import count_gpus, install_advice, torch_works
from abreast.weights.source import WeightSource

_REINSTALL = "Run `pip install --force-reinstall numba llvmlite` to restore the fast kernels."


class Share(NamedTuple):
    """What one backend runs: the whole model, or a rank's part of it."""

    program: Program
    source: WeightSource
    sampleable: int
    transport: Transport | None = None


def choose_device(config: EngineConfig, has_gpus: Callable[[], object] = count_gpus) -> str:
    device = config.device
    if device == "auto":
        device = "cuda" if config.backend != "cpu" and has_gpus() else "cpu"
    if config.backend == "cpu" and device != "cpu":
        raise ConfigError(f"backend='cpu' cannot run on device={device!r}. Leave out one of the two.")
    return device


def choose_backend(config: EngineConfig, device: str) -> str:
    return "cpu" if device == "cpu" and config.backend != "torch" else "torch"


def intended_method(config: EngineConfig, program: Program, source: WeightSource) -> str:
    """The ``method`` of the backend that would start on this machine, if nothing fell back."""
    device = choose_device(config).partition(":")[0]
    if choose_backend(config, device) == "torch":
        return f"torch on {device}"
    try:
        return method_of(program, FixedPoint(source, program, forms(_target(config), config.dtype)))
    except BackendError as error:
        raise _cannot_start(error) from None


def _cannot_start(cause: BackendError) -> BackendError:
    return BackendError(f"The cpu backend cannot start: {cause}. {_REINSTALL}")


def select_backend(config: EngineConfig, share: Share) -> Backend:
    device = choose_device(config)
    if choose_backend(config, device) == "torch":
        return _torch_backend(config, share, device)
    try:
        backend = _cpu_backend(config, share)
    except BackendError as error:
        if config.backend == "cpu" or config.deterministic or not torch_works():
            raise _cannot_start(error) from None
        notice(
            f"the cpu backend is off, and torch runs instead, slower and without the same bits: {error}.", _REINSTALL
        )
        return _torch_backend(config, share, device)
    _no_graphs(config)
    if config.dtype not in ("auto", "float32"):
        notice(f"dtype has no effect: the cpu backend has an arithmetic of its own, or float32, but no {config.dtype}.")
    return backend


def _target(config: EngineConfig) -> Target:
    try:
        return Target.host() if config.tuned_kernels else PORTABLE
    except (ImportError, OSError) as error:
        raise BackendError(f"llvmlite cannot be loaded ({one_line(error)})") from None


def _cpu_backend(config: EngineConfig, share: Share) -> Backend:
    target = _target(config)
    try:
        return _proved(config, share, target)
    except BackendError as error:
        if target == PORTABLE:
            raise
        backend = _proved(config, share, PORTABLE)
        notice(f"portable kernels run instead of the tuned ones, and are slower: {error}.", _REINSTALL)
        return backend


def _proved(config: EngineConfig, share: Share, target: Target) -> Backend:
    threads = config.num_threads or host.default_threads()
    source = FixedPoint(share.source, share.program, forms(target, config.dtype))
    dtypes = {source.dtype(weight) for weight in share.program.weights() if weight.is_matrix}
    for_probes = {name for dtype in dtypes for name in probe_kernels(dtype)}
    backend = CpuBackend(share.program, source, share.sampleable, threads, target, share.transport, for_probes)
    for dtype in dtypes:
        probe(target, dtype)
    return backend


def _torch_backend(config: EngineConfig, share: Share, device: str) -> Backend:
    try:
        from abreast.backends.cuda.backend import GpuBackend
        from abreast.backends.torch.backend import TorchBackend
    except (ImportError, OSError) as error:
        fix = "Run `pip install torch`." if device == "cpu" else install_advice()
        raise BackendError(
            f"{'backend=torch' if device == 'cpu' else f'device={device}'} needs PyTorch, which cannot be imported "
            f"({one_line(error)}). {fix.rstrip('.')}, or leave out backend and device to run on the CPU."
        ) from None
    arguments = share.program, share.source, share.sampleable, device, config.dtype, config.num_threads, share.transport
    if device.startswith("cuda") or (device == "cpu" and interpreted()):
        return GpuBackend(*arguments, wishes=Wishes.of(config))
    if config.deterministic:
        raise ConfigError(
            f"deterministic=True cannot be kept by plain torch ops on {device}. Use the cpu backend, or a CUDA or ROCm "
            "GPU."
        )
    _no_graphs(config)
    return TorchBackend(*arguments)


def _no_graphs(config: EngineConfig) -> None:
    if config.enforce_eager:
        notice("enforce_eager has no effect: graphs are captured only on a GPU.")
