"""Chooses the backend, and falls back, with a notice, when the tuned one cannot be trusted."""

from collections.abc import Callable

from abreast.backends.base import LocalExecutor, Shard
from abreast.backends.cpu.compiler.target import PORTABLE, Target
from abreast.backends.cpu.self_test import tested_executor
from abreast.backends.cpu.weights.fixed_point import FixedPoint, forms, method_of
from abreast.backends.cuda.toolchain import interpreted
from abreast.core.errors import BackendError, ConfigError, one_line
from abreast.core.notices import notice
from abreast.options.config import EngineConfig
from abreast.program.kv_dtype import method_suffix
from abreast.program.program import Program
from abreast.system import host
from abreast.system.gpus import count_gpus, install_advice, torch_fault
from abreast.weights.source import WeightSource

_REINSTALL = "Run `pip install --force-reinstall numba llvmlite` to restore the fast kernels."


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
        return f"torch on {device}{method_suffix(program)}"
    try:
        return method_of(program, FixedPoint.of(source, program, _forms(config, program, _target(config))))
    except BackendError as error:
        raise _cannot_start(error) from None


def _cannot_start(cause: BackendError) -> BackendError:
    return BackendError(f"The cpu backend cannot start: {cause}. {_REINSTALL}")


def select_executor(config: EngineConfig, shard: Shard) -> LocalExecutor:
    device = choose_device(config)
    if choose_backend(config, device) == "torch":
        return _torch_executor(config, shard, device)
    try:
        executor = _cpu_executor(config, shard)
    except BackendError as error:
        if config.backend == "cpu" or config.deterministic or torch_fault():
            raise _cannot_start(error) from None
        problem = f"the cpu backend is off, and torch runs instead, slower and without the same bits: {error}."
        notice(problem, _REINSTALL)
        return _torch_executor(config, shard, device)
    _note_no_graphs(config)
    if config.dtype not in ("auto", "float32") and not shard.program.is_encoder:
        notice(f"dtype has no effect: the cpu backend has an arithmetic of its own, or float32, but no {config.dtype}.")
    return executor


def _target(config: EngineConfig) -> Target:
    try:
        return Target.host() if config.tuned_kernels else PORTABLE
    except (ImportError, OSError) as error:
        raise BackendError(f"llvmlite cannot be loaded ({one_line(error)})") from None


def _forms(config: EngineConfig, program: Program, target: Target) -> dict[str, str]:
    """Encoders are published in float32. Any of them takes 16-bit products if ``dtype`` asks for 16 bits."""
    found, rounds = (
        forms(target, config.dtype),
        program.rounds_float32 or (program.is_encoder and config.dtype != "auto"),
    )
    return found | {"f32": found["f16"]} if rounds and "f16" in found else found


def _cpu_executor(config: EngineConfig, shard: Shard) -> LocalExecutor:
    threads = config.num_threads or host.default_threads()

    def tested(target: Target) -> LocalExecutor:
        return tested_executor(shard, _forms(config, shard.program, target), threads, target)

    target = _target(config)
    try:
        return tested(target)
    except BackendError as error:
        if target == PORTABLE:
            raise
        executor = tested(PORTABLE)
        notice(f"portable kernels run instead of the tuned ones, and are slower: {error}.", _REINSTALL)
        return executor


def _torch_executor(config: EngineConfig, shard: Shard, device: str) -> LocalExecutor:
    try:
        from abreast.backends.cuda.executor import GpuExecutor
        from abreast.backends.torch.executor import TorchExecutor
    except (ImportError, OSError) as error:
        fix = "Run `pip install torch`." if device == "cpu" else install_advice()
        raise BackendError(
            f"{'backend=torch' if device == 'cpu' else f'device={device}'} needs PyTorch, which cannot be imported "
            f"({one_line(error)}). {fix.rstrip('.')}, or leave out backend and device to run on the CPU."
        ) from None
    if device.startswith("cuda") or (device == "cpu" and interpreted()):
        return GpuExecutor(shard, config, device)
    if config.deterministic:
        raise ConfigError(
            f"deterministic=True cannot be kept by plain torch ops on {device}. Use the cpu backend, or a CUDA or ROCm "
            "GPU."
        )
    _note_no_graphs(config)
    return TorchExecutor(shard, config, device)


def _note_no_graphs(config: EngineConfig) -> None:
    if config.enforce_eager:
        notice("enforce_eager has no effect: graphs are captured only on a GPU.")
