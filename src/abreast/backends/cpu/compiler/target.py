"""The CPU that the kernels are compiled for."""

import contextlib
import ctypes
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Target:
    name: str
    features: str

    @classmethod
    def host(cls) -> "Target":
        """This machine, unless Numba's own variables name a weaker CPU."""
        from llvmlite import binding

        name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
        if features is None:
            try:
                features = "" if name else binding.get_host_cpu_features().flatten()
            except RuntimeError:  # LLVM cannot list them on some systems
                features = ""
            if not name and "+dotprod" not in features and _has_arm_dot_product():
                features = f"{features},+dotprod".lstrip(",")
        if "+amx-int8" in features and not _may_use_amx():
            features = features.replace("+amx-", "-amx-")
        return cls(name or binding.get_host_cpu_name(), features)

    @property
    def x86(self) -> bool:
        return platform.machine().lower() in ("x86_64", "amd64")

    @property
    def arm(self) -> bool:
        return platform.machine().lower() in ("aarch64", "arm64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def converts_half(self) -> bool:
        return self.arm or self.has("f16c")

    @property
    def multiplies_bytes(self) -> bool:
        """Four to a lane, in one instruction."""
        return any(map(self.has, ("avx512vnni", "avxvnni", "dotprod")))

    @property
    def reads_faster_once(self) -> bool:
        """Zen 5 reads memory 5 to 10% faster when told not to keep the lines. No other CPU has been measured."""
        return self.name == "znver5"

    @property
    def accumulators(self) -> int:
        """How many 16-lane sums a tile keeps in registers, leaving the rest for its operands.

        Such a sum takes 1 of AVX-512's 32 registers, 2 of AVX's 16, 4 of NEON's 32, and 4 of SSE's 16.
        """
        return 24 if self.has("avx512f") else 6 if self.has("avx") else 5 if self.arm else 2

    @property
    def label(self) -> str:
        named = (("avx512f", "AVX-512"), ("avx2", "AVX2"), ("avx", "AVX"))
        return next((label for feature, label in named if self.has(feature)), "NEON" if self.arm else "portable code")

    @property
    def arithmetic(self) -> str:
        """Equal for CPUs that give the same bits. A virtual machine may hide a feature and keep the name."""
        return f"{self.name} ({self.label}{' with byte products' if self.multiplies_bytes else ''})"


def _may_use_amx() -> bool:
    """Linux kills a process that uses AMX without having asked, and may refuse."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data)


def _has_arm_dot_product() -> bool:
    """LLVM may not list it."""
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    with contextlib.suppress(OSError):
        return platform.machine() == "aarch64" and "asimddp" in _CPU_INFO.read_text(errors="replace").split()
    return False


PORTABLE = Target("generic", "")
