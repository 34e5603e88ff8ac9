"""Opens a model's folder of the prefix cache on disk. Its key is all that shapes a page, besides tokens and adapter."""

import contextlib
import errno
import hashlib
import importlib.metadata
import os
import sys

from abreast.backends.base import LocalExecutor
from abreast.core.errors import ConfigError
from abreast.options.config import EngineConfig
from abreast.system import disk_cache
from abreast.system.children import PACKAGE
from abreast.system.prefix_files import PrefixFiles, make_root

_OPTIONS = ("dtype", "quantization", "kv_cache_dtype", "tuned_kernels", "deterministic")
_CODE = ("backends", "checkpoint", "core", "program", "weights")
_LIBRARIES = ("numba", "llvmlite", "numpy", "torch", "triton")


def check_folder(config: EngineConfig) -> None:
    """A full disk may have room later, and costs only the recomputation."""
    if config.prefix_cache_disk_bytes is None:
        return
    try:
        if not os.access(make_root(), os.W_OK):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise ConfigError(
                f"The prefix cache cannot be kept in {disk_cache.root() / disk_cache.PREFIXES} ({error.strerror}). Set "
                "ABREAST_CACHE_DIR to a folder of your own, or leave out prefix_cache_disk_bytes."
            ) from None


def entry_sizes(executor: LocalExecutor) -> tuple[int, ...]:
    """The bytes of a page in each group, and of any slot of recurrent state."""
    return *executor.footprint.pages, *filter(None, [executor.program.state_bytes])


def prefix_files(config: EngineConfig, executor: LocalExecutor, name: str, limit: int) -> PrefixFiles:
    """The program's ``repr`` has every constant, such as RoPE's frequencies. Threads and limits shape no page."""
    source, info = executor.source, executor.info
    options = {option: value for option, value in vars(config).items() if option in _OPTIONS}
    about: list[object] = [executor.program.body, source.fingerprint(), source.stamp(), source.origin, options]
    about += [type(executor).__name__, info.arithmetic, info.method, entry_sizes(executor), sys.byteorder]
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            about.append(importlib.metadata.version(library))
    key = hashlib.sha256(repr(about).encode(errors="replace"))
    for path in (path for folder in _CODE for path in sorted((PACKAGE / folder).rglob("*.py"))):
        key.update(path.read_bytes())
    return PrefixFiles(key.hexdigest(), f"{name}: prompts' prefixes, with {info.method}", limit)
