"""What must hold before any rank loads a weight: all are alike, and what one sends is what the others get."""

import contextlib
import hashlib
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from abreast.backends.cpu.compiler.target import Target
from abreast.core.errors import RankError
from abreast.core.step import Array
from abreast.distributed.transport import HostTransport, Transport
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.system.children import package_digest

Facts = dict[str, str]
_FIXES = {
    "Abreast's code": "Install the same version of Abreast on every host, and restart after you upgrade or edit it.",
    "config": "Give every host the same config.json and hf_overrides.",
    "checkpoint": "Copy the same files to every host, or name one revision. They must not change while it runs.",
    "the layout": "Run the same command on every host.",
    "backend": "Run the same command on every host.",
    "CPU type": "Use hosts of one type, or have all compile for the same one: set NUMBA_CPU_NAME=x86-64-v3 and "
    "NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c.",
    "arithmetic": "Use devices of one type, and the same dtype. See the notices above for a rank that fell back.",
    "dtype": "Give a dtype that all the devices have.",
}
_LAYOUT = "tensor_parallel_size", "nnodes", "tp_compress", "pipeline_parallel_size", "pipeline_layers", "deterministic"
_SMALL, _LARGE, _ROUNDS = 1 << 10, 1 << 20, 9


def launch_facts(config: EngineConfig) -> Facts:
    layout = " ".join(f"{name}={getattr(config, name)}" for name in _LAYOUT)
    return {"the layout": layout, "Abreast's code": package_digest()}


def model_facts(model: Model, config: EngineConfig) -> Facts:
    program = hashlib.sha256(repr(model.program).encode()).hexdigest()[:12]
    return {"config": program, "checkpoint": model.source.fingerprint()} | launch_facts(config)


def host_facts(config: EngineConfig) -> Facts:
    facts = {"backend": f"{config.backend} on {config.device.partition(':')[0]}"}
    facts["Python"] = ".".join(platform.python_version_tuple()[:2])
    spread = config.distributed_executor_backend == "ray" or config.nnodes > 1
    libraries = ["numpy", "numba", "llvmlite"] if config.backend == "cpu" else ["numpy"]
    for library in [*libraries, "torch"] if spread or config.backend != "cpu" else libraries:
        facts[library] = "none"
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[library] = importlib.metadata.version(library).partition("+")[0]
    if config.backend == "cpu":
        with contextlib.suppress(ImportError, OSError):  # compiling the kernels fails too, and gives the fix
            facts["CPU type"] = f"{platform.machine()} {Target.host().arithmetic}"
    return facts


def compare(wanted: Facts, owner: str, others: Mapping[str, Facts], phase: str) -> None:
    """Raises for the first of the others whose facts differ from those of ``owner``, listing all that differ."""
    for label, facts in others.items():
        if names := [name for name in wanted if facts.get(name, wanted[name]) != wanted[name]]:
            differences = "; ".join(f"{name} is {facts[name]}, not {wanted[name]}" for name in names)
            fixes = (_FIXES.get(it.partition(" of ")[0], f"Install {it} {wanted[it]} on every host.") for it in names)
            advice = " ".join(dict.fromkeys(fixes))
            raise RankError(f"{label} differs from {owner}, as found while {phase}: {differences}. {advice}")


def _pattern(rank: int, size: int, number: int) -> Array:
    """Its length differs for each rank, and its content for each rank and round."""
    return np.random.default_rng([rank, number]).integers(0, 256, size + 8 * rank, np.uint8)


def check_link(transport: Transport, device: str) -> dict[str, Any]:
    """All-gathers known bytes, in small and large pieces. Returns the times, and the ranks whose bytes were wrong."""
    wrong, seconds = set(), []
    for number, size in enumerate([_SMALL] * _ROUNDS + [_LARGE] * 2):
        piece: Any = _pattern(transport.rank, size, number)
        if not isinstance(transport, HostTransport):
            import torch

            piece = torch.from_numpy(piece).to(device)
        began = time.perf_counter()
        pieces = transport.gather(piece, [size + 8 * rank for rank in range(transport.size)])
        pieces = pieces if isinstance(transport, HostTransport) else [each.cpu().numpy() for each in pieces]
        seconds.append(time.perf_counter() - began)
        wrong |= {rank for rank, got in enumerate(pieces) if not np.array_equal(got, _pattern(rank, size, number))}
    return {"wrong": sorted(wrong), "small": statistics.median(seconds[:_ROUNDS]), "large": min(seconds[_ROUNDS:])}
