"""Compiled kernels on disk. An entry is named by all that shapes it, written atomically, and checked when read."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from abreast.backends.cpu.compiler.target import Target
from abreast.backends.source_digest import source_digest
from abreast.core.notices import notice
from abreast.system import disk_cache

_SOURCES = (
    "backends/cpu/kernels/*.py",
    "backends/cpu/abi.py",
    "backends/cpu/forms.py",
    "weights/formats.py",
    "backends/cpu/registry/*.py",
    "backends/cpu/weights/adapters.py",
    "backends/cpu/compiler/[bt]*.py",
    "core/sizes.py",
    "core/step.py",
    "program/formula.py",
    "program/ops/encoder.py",
)
"""The kernels, what they import, and the compiler."""
_LOCK_SECONDS = 60


class KernelCache:
    def __init__(self, target: Target) -> None:
        key = hashlib.sha256(repr((target, sys.platform, platform.machine(), source_digest(_SOURCES))).encode())
        for library in ("numba", "llvmlite"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                key.update(importlib.metadata.version(library).encode())
        self.folder = disk_cache.root() / "kernels" / key.hexdigest()[:24]
        self._writable = True

    def _path(self, name: str) -> Path:
        """A name may end in a formula."""
        return self.folder / ".".join([*name.split(".")[:2], hashlib.sha256(name.encode()).hexdigest()[:16]])

    def read(self, name: str) -> bytes | None:
        try:
            data = self._path(name).read_bytes()
        except OSError:
            return None
        return data[32:] if _digest(name, data[32:]) == data[:32] else None

    def write(self, name: str, code: bytes) -> None:
        if not self._writable:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                (Path(scratch) / "new").write_bytes(_digest(name, code) + code)
                os.replace(Path(scratch) / "new", self._path(name))
        except OSError as error:
            self._writable = False
            notice(
                f"the kernels cannot be kept in {disk_cache.root()} ({error.strerror}), so each start compiles them. "
                "Set ABREAST_CACHE_DIR to a writable folder."
            )

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Lets one process compile while the others wait for its result. Going on without the lock is only slower."""
        import filelock

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.folder / "lock", timeout=_LOCK_SECONDS))
            yield


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
