"""The entries of the cache on disk, for the commands that show and delete them."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.system import disk_cache

_WRITER_SECONDS = 10
_OF_A_MODEL = re.compile(
    r"the (?:weights|tokenizer) of (.*)|(.*): (?:packed |sizes of channels|prompts' prefixes).*", re.DOTALL
)
"""The descriptions of converted files, and of packed weights, balancing scales and prefixes."""


class Item(NamedTuple):
    folder: Path
    size: int
    used: float
    description: str

    @property
    def model(self) -> str | None:
        """The folder or GGUF file that it was made from. For prefixes, the model's name as it was given."""
        found = _OF_A_MODEL.fullmatch(self.description)
        return found[1] or found[2] if found else None


def items() -> list[Item]:
    """The most recently used come first."""
    found = []
    for kind in disk_cache.KINDS:
        for folder in (disk_cache.root() / kind).glob("[0-9a-f]" * 24 + "*"):
            with contextlib.suppress(OSError):  # a lock file, or an entry that has just been replaced
                size = sum(map(_size, os.scandir(folder)))
                unnamed = "compiled kernels" if kind == "kernels" else "unfinished or damaged"
                description = str(disk_cache.read_manifest(folder).get("description", unnamed))
                found.append(Item(folder, size, folder.stat().st_mtime, description))
    return sorted(found, key=lambda item: -item.used)


def _size(file: os.DirEntry[str]) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:  # a running model has just evicted it
        return 0


def delete(chosen: Iterable[Item]) -> int:
    """Returns the bytes that were freed."""
    import filelock

    freed = 0
    for item in chosen:
        try:
            with _locked(item.folder):
                shutil.rmtree(item.folder)
            freed += item.size
        except filelock.Timeout:
            doing = "writing to" if _is_prefixes(item.folder) else "starting from"
            notice(f"{item.folder} is kept, since a model is {doing} it.")
        except OSError as error:
            raise ConfigError(f"{item.folder} cannot be deleted ({error.strerror}). Check its permissions.") from None
    return freed


def _is_prefixes(folder: Path) -> bool:
    return folder.parent.name == disk_cache.PREFIXES


def _locked(folder: Path) -> Any:
    """All prefixes have one lock, which a running model holds only while it writes an entry."""
    if _is_prefixes(folder):
        return disk_cache.lock_of(folder.parent).acquire(_WRITER_SECONDS, poll_interval=0.002)
    return contextlib.nullcontext() if folder.parent.name == "kernels" else disk_cache.lock_of(folder).acquire(0)
