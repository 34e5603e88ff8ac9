"""The notice that the default model is only a demonstration, with a better one for this machine."""

import sys

from abreast.core.notices import notice
from abreast.core.sizes import GIB, format_size
from abreast.options.config import EngineConfig
from abreast.system import gpus, host

COMMANDS = ("chat", "generate", "serve")
_BETTER = {
    "Qwen/Qwen3-8B": 8.2e9,
    "Qwen/Qwen3-4B-Instruct-2507": 4.0e9,
    "Qwen/Qwen3-1.7B": 1.7e9,
    "Qwen/Qwen3-0.6B": 0.6e9,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 0.36e9,
}
"""Chat models that need no licence to be accepted, from the largest down, each with its number of weights."""
_BYTES_FOR_A_WEIGHT = 2.4
"""16 bits, and a fifth more for a KV cache of some thousand tokens."""
_PROCESS_BYTES = GIB


def introduce(command: str, config: EngineConfig) -> None:
    memory = _memory(config)
    usable = min(memory.free, memory.total * config.gpu_memory_utilization)
    if config.max_memory and memory.name != "GPU memory":
        usable = min(usable, config.max_memory)
    advice = "For real use, name a larger one. `abreast doctor MODEL` says whether it fits."
    if better := best_fit(usable):
        advice = f"A better one that fits in this machine's {format_size(usable)}: `abreast {command} {better}`."
    notice(f"no model is named, so this is SmolLM2-135M, a demonstration that is often wrong. {advice}")


def best_fit(size: float) -> str | None:
    return next((name for name, count in _BETTER.items() if count * _BYTES_FOR_A_WEIGHT + _PROCESS_BYTES <= size), None)


def _memory(config: EngineConfig) -> host.Memory:
    """Of the first GPU if the model will run on one. Asking how much of it is free would take some of it."""
    if "cpu" in (config.backend, config.device) or not gpus.count_gpus():
        return host.memory()
    total = int(sys.modules["torch"].cuda.get_device_properties(0).total_memory)
    return host.Memory(total, total, "GPU memory")
