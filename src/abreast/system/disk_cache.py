"""The cache on disk. An entry that is stale, damaged or missing is simply rebuilt."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PREFIXES = "prefixes"
KINDS = ("weights", "converted", "kernels", "tuning", PREFIXES)
MANIFEST = "manifest.json"
_BUILDING = ".building"


def root() -> Path:
    if chosen := os.environ.get("ABREAST_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "abreast"


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def lock_of(folder: Path) -> Any:
    """The OS releases it when its holder exits. Its file is never removed, since a process may be waiting on it."""
    import filelock

    return filelock.FileLock(folder.with_name(folder.name.removesuffix(_BUILDING) + ".lock"))


class Entry:
    """A folder that is made whole and then moved into place.

    It is found by ``name``. ``version`` holds all else that shapes it, so stale entries do not pile up.
    """

    def __init__(self, kind: str, name: str, version: str) -> None:
        self.folder = root() / kind / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:24]
        self._scratch = self.folder.with_name(self.folder.name + _BUILDING)
        self._version = version

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """One process builds while the others wait for its result. In a folder that is read-only, none builds."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                self.folder.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_of(self.folder))
            yield

    def notes(self) -> Any:
        """The notes that its builder left, or None if the entry is missing or stale."""
        manifest = read_manifest(self.folder)
        if manifest.get("version") != self._version:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder)  # for the time of its last use
        return manifest.get("notes")

    def discard(self) -> None:
        """A process that has its files open keeps them."""
        for folder in (self.folder, self._scratch):
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def building(self, description: str) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Hold the lock. Yields a folder to fill, and a dict for notes. Raises OSError if writing fails."""
        self.discard()
        self._scratch.mkdir(parents=True)
        try:
            notes: dict[str, Any] = {}
            yield self._scratch, notes
            manifest = {"version": self._version, "description": description, "notes": notes}
            (self._scratch / MANIFEST).write_text(json.dumps(manifest))
            self._scratch.rename(self.folder)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
