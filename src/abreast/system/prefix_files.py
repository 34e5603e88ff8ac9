"""The files of the prefix cache on disk: a folder for each way to run a model, and in it a file for each entry.

A file is a checksum and opaque bytes. Its time of modification is its place in the order of eviction. Readers take no
lock. Writers hold one for all the folders, under which they keep a count of the bytes in them.
"""

import contextlib
import errno
import heapq
import json
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from abreast.core.sizes import GIB, round_up
from abreast.core.step import Array
from abreast.system import disk_cache

_CHECKSUM_BYTES = 16
_BLOCK = 4096
"""A file is counted in whole blocks, as a disk holds it."""
_USED, _UNFINISHED, _COUNT = "used", "unfinished", struct.Struct("<q")
_KEPT_SHARE = 7 / 8
"""Of the limit, after an eviction. So the folders are listed only once in many writes."""
_LOCK_SECONDS = 5
_LISTED = 16384


def make_root() -> Path:
    """Raises OSError if it cannot be this user's alone."""
    root = disk_cache.root() / disk_cache.PREFIXES
    root.mkdir(0o700, parents=True, exist_ok=True)
    root.chmod(0o700)
    return root


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


class PrefixFiles:
    """Any thread may read. One at a time may write."""

    def __init__(self, key: str, description: str, limit: int) -> None:
        """``key`` is a digest of all that shapes the entries, besides their names."""
        self._key, self._description, self._limit = key, description, limit
        self._root = disk_cache.root() / disk_cache.PREFIXES
        self.folder = self._root / key[:24]
        self._prefix = f"{self.folder}{os.sep}"
        self._lock: Any = None
        self._counted = False
        """The first write lists the folders, since a process may have been killed, or have had a higher limit."""
        self._refused = 0
        """The time of use of the last entry for which no room could be made."""

    def has(self, name: str) -> bool:
        return os.path.exists(self._prefix + name)

    def read(self, name: str, out: Array) -> bool:
        """False if it is missing, or damaged. Then it is deleted."""
        try:
            with open(self._prefix + name, "rb") as file:
                checksum = file.read(_CHECKSUM_BYTES)
                if file.readinto(out.data) == len(out) and checksum == self._checksum(name, out):
                    return True
            os.unlink(self._prefix + name)
        except OSError:
            pass
        return False

    def touch(self, name: str, used: int) -> bool:
        """``used`` is in nanoseconds since the epoch. False if it is missing."""
        try:
            os.utime(self._prefix + name, ns=(used, used))
        except OSError:
            return False
        return True

    def note_use(self) -> None:
        """For ``abreast cache list``."""
        with contextlib.suppress(OSError):
            os.utime(self.folder)

    def write(self, name: str, data: Array, used: int) -> None:
        """Unless only more recent entries could make room for it. Raises OSError if the disk will not have it."""
        size, checksum = round_up(_CHECKSUM_BYTES + len(data), _BLOCK), self._checksum(name, data)
        with self._locked():
            if shutil.disk_usage(self._root).free < size + min(self._limit, GIB):  # a cache must not fill the disk
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            if not self._reserve(size, used):
                return
            self._make_folder()
            unfinished = self.folder / _UNFINISHED  # what a killed process has left of it is overwritten, or evicted
            try:
                with open(unfinished, "wb", opener=_open_private) as file:
                    file.write(checksum)
                    file.write(data.data)
                os.utime(unfinished, ns=(used, used))
                unfinished.replace(self._prefix + name)
            finally:
                unfinished.unlink(missing_ok=True)

    def _checksum(self, name: str, data: Array) -> bytes:
        """Of the name too, so that a file in another's place is not taken for it."""
        checksum = xxhash.xxh3_128(f"{self._key} {name}".encode())
        checksum.update(data.data)
        return checksum.digest()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._root.is_dir():
            make_root()
        self._lock = self._lock or disk_cache.lock_of(self._root)
        with self._lock.acquire(_LOCK_SECONDS, poll_interval=0.002):
            yield

    def _make_folder(self) -> None:
        if not disk_cache.read_manifest(self.folder):
            self.folder.mkdir(0o700, exist_ok=True)
            with open(self.folder / disk_cache.MANIFEST, "w", opener=_open_private) as file:
                json.dump({"description": self._description}, file)

    def _reserve(self, size: int, used: int) -> bool:
        """The count is raised before a file is written, and lowered only by a listing. So it never errs low."""
        with open(self._root / _USED, "r+b", buffering=0, opener=_open_private) as file:
            stored = file.read(_COUNT.size)
            total = _COUNT.unpack(stored)[0] if self._counted and len(stored) == _COUNT.size else -1
            if total + size > self._limit and used <= self._refused:
                return False
            if total < 0 or total + size > self._limit:
                total, self._counted = self._evict(size, used), True
            fits = total + size <= self._limit
            self._refused = self._refused if fits else used
            file.seek(0)
            file.write(_COUNT.pack(total + size if fits else total))
        return fits

    def _evict(self, size: int, used: int) -> int:
        """Makes room for an entry, if that takes only less recent ones. Gives the bytes that are left."""
        folders = [entry.path for entry in os.scandir(self._root) if entry.is_dir(follow_symlinks=False)]
        total = sum(own for folder in folders for _, own, _ in _entries(folder))
        goal = self._limit if total + size <= self._limit else _KEPT_SHARE * self._limit
        for time, own, path in _oldest_first(folders) if total + size > goal else ():
            if time >= used and total <= self._limit:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            if (total := total - own) + size <= goal:
                break
        for folder in folders:
            if next(_entries(folder), None) is None:
                shutil.rmtree(folder, ignore_errors=True)
        return total


def _entries(folder: str) -> Iterator[tuple[int, int, str]]:
    """Of each: when it was last used, its size and its path."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if entry.name != disk_cache.MANIFEST:
                    status = entry.stat(follow_symlinks=False)
                    yield status.st_mtime_ns, round_up(status.st_size, _BLOCK), entry.path


def _oldest_first(folders: list[str]) -> Iterator[tuple[int, int, str]]:
    """For a caller that deletes each. It holds only a part of the listing at a time."""
    while oldest := heapq.nsmallest(_LISTED, (file for folder in folders for file in _entries(folder))):
        yield from oldest
