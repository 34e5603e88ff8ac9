"""What must hold before any rank loads a weight: all are alike, and what one sends is what the others get."""

import hashlib
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from abreast.backends.cpu.compiler.target import Target
from abreast.core.errors import RankError
from abreast.core.step import Array
from abreast.distributed.transport import HostTransport, Transport
from abreast.options.config import EngineConfig
from abreast.runner.model import Model

Facts = dict[str, str]
_SAME_CPU = (
    "Use hosts of one type, or have all compile for the same one: set NUMBA_CPU_NAME=x86-64-v3 and "
    "NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c."
)
_SAME_COMMAND = "Run the same command on every host."
_FIXES = {
    "Abreast's code": "Install the same version of Abreast on every host, and restart after you upgrade or edit it.",
    "config": "Give every host the same config.json and hf_overrides.",
    "checkpoint": "Copy the same files to every host, or name one revision. They must not change while it runs.",
    "the layout": _SAME_COMMAND,
    "backend": _SAME_COMMAND,
    "CPU type": _SAME_CPU,
    "arithmetic": "Use devices of one type, and the same dtype. See the notices above for a rank that fell back.",
}
_SMALL, _LARGE, _ROUNDS = 1 << 10, 1 << 20, 9
_BAD_LINK = {
    "NCCL": "Set NCCL_P2P_DISABLE=1, or turn off PCIe ACS and the IOMMU, which can break copies between GPUs.",
    "gloo": "Check the network between the hosts, or choose another interface with GLOO_SOCKET_IFNAME.",
}


def link_advice(transport: str | None) -> str:
    return _BAD_LINK.get(transport or "", "Check the host's memory and load.")


def layout(config: EngineConfig) -> Facts:
    names = "tensor_parallel_size", "nnodes", "tp_compress"
    return {"the layout": " ".join(f"{name}={getattr(config, name)}" for name in names)}


def model_facts(model: Model, config: EngineConfig) -> Facts:
    program = hashlib.sha256(repr(model.program).encode()).hexdigest()[:12]
    return {"config": program, "checkpoint": model.source.fingerprint()} | layout(config)


def host_facts(config: EngineConfig) -> Facts:
    facts = {"backend": f"{config.backend} on {config.device.partition(':')[0]}"}
    facts["Python"] = ".".join(platform.python_version_tuple()[:2])
    spread = config.distributed_executor_backend == "ray" or config.nnodes > 1
    libraries = ["numpy", "numba", "llvmlite", *["torch"] * spread] if config.backend == "cpu" else ["numpy", "torch"]
    for library in libraries:
        try:
            facts[library] = importlib.metadata.version(library).partition("+")[0]
        except importlib.metadata.PackageNotFoundError:
            facts[library] = "none"
    if config.backend == "cpu":
        try:
            target = Target.host()
        except (ImportError, OSError):  # preparing the kernels says what to do about that
            return facts
        facts["CPU type"] = f"{platform.machine()} {target.arithmetic}"
    return facts


def compare(wanted: Mapping[str, str], owner: str, others: Sequence[tuple[str, Mapping[str, str]]], phase: str) -> None:
    """Raises at the first rank that differs from ``owner``, with all that differs."""
    for label, facts in others:
        if names := [name for name in wanted if facts.get(name, wanted[name]) != wanted[name]]:
            differences = "; ".join(f"{name} is {facts[name]}, not {wanted[name]}" for name in names)
            fixes = (_FIXES.get(name, f"Install {name} {wanted[name]} on every host.") for name in names)
            raise RankError(
                f"{label[0].upper()}{label[1:]} differs from {owner}, as found while {phase}: {differences}. "
                + " ".join(dict.fromkeys(fixes))
            )


def _pattern(rank: int, size: int, turn: int) -> Array:
    """Of another length and content for each rank and turn."""
    return np.random.default_rng([rank, turn]).integers(0, 256, size + 8 * rank, np.uint8)


def prove(transport: Transport, device: str) -> dict[str, Any]:
    """Gathers known bytes, few and many. Returns the times, and the ranks whose bytes came wrong."""
    wrong, seconds = set(), []
    for turn, size in enumerate([_SMALL] * _ROUNDS + [_LARGE] * 2):
        piece: Any = _pattern(transport.rank, size, turn)
        if not isinstance(transport, HostTransport):
            import torch

            piece = torch.from_numpy(piece).to(device)
        began = time.perf_counter()
        pieces = transport.gather(piece, [size + 8 * rank for rank in range(transport.size)])
        pieces = pieces if isinstance(transport, HostTransport) else [each.cpu().numpy() for each in pieces]
        seconds.append(time.perf_counter() - began)
        wrong |= {rank for rank, got in enumerate(pieces) if not np.array_equal(got, _pattern(rank, size, turn))}
    return {"wrong": sorted(wrong), "small": statistics.median(seconds[:_ROUNDS]), "large": min(seconds[_ROUNDS:])}
