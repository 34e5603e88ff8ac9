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
_MOST_ON_A_CPU = 4.0e9
"""Each token reads every weight, so on a CPU a larger model is slow to talk to."""
_BYTES_FOR_A_WEIGHT = 2.4
"""16 bits, and a fifth more for a KV cache of some thousand tokens."""
_PROCESS_BYTES = GIB


def introduce(command: str, config: EngineConfig) -> None:
    on_gpu = "cpu" not in (config.backend, config.device) and gpus.count_gpus() > 0
    if on_gpu:  # asking how much of it is free would take some of it
        usable = sys.modules["torch"].cuda.get_device_properties(0).total_memory * config.gpu_memory_utilization
    else:
        ram = host.memory()
        usable = min(ram.free, ram.total * config.gpu_memory_utilization, config.max_memory or ram.total)
    advice = "For real use, name a larger one. `abreast doctor MODEL` says whether it fits."
    if better := best_fit(usable, on_gpu):
        advice = f"For better replies, within the {format_size(usable)} available here: `abreast {command} {better}`."
    notice(f"no model is named, so this is SmolLM2-135M, a demonstration that is often wrong. {advice}")


def best_fit(memory: float, on_gpu: bool) -> str | None:
    fitting = (name for name, count in _BETTER.items() if count * _BYTES_FOR_A_WEIGHT + _PROCESS_BYTES <= memory)
    return next((name for name in fitting if on_gpu or _BETTER[name] <= _MOST_ON_A_CPU), None)
