"""Keeps a run's results on disk in the order in which they finish. docs/commands.md gives the format."""

import contextlib
import functools
import json
import os
import re
import secrets
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from abreast.core.errors import ConfigError, brief
from abreast.system.writes import close_quietly, writing

FORMAT = 1
_MAGIC = b'{"abreast_journal": '
_RECEIPT = re.compile(rb"\[(\d+), (\d+)\]\n")
"""Follows a result: the index of its line, and the CRC-32 of the result, begun at that index."""
_CHUNK = 1 << 20
_SYNC_SECONDS = 5.0


class Journal:
    """One thread may append while another reads. Closing removes the file, unless it holds an unfinished run."""

    def __init__(self, path: Path | None, fix: str, mode: int = 0o600) -> None:
        """Without a path it is temporary. ``fix`` says what to do once a full disk has room again."""
        self.path, self._fix = path, fix
        self.header: dict[str, Any] = {}
        """Empty until a run has begun. One that stopped before its first result counts as never begun."""
        self._spans: dict[int, tuple[int, int]] = {}
        self._end = 0
        self._worth_keeping = False
        self._lock, self._synced = threading.Lock(), time.monotonic()
        self._file: IO[bytes] = _open_locked(path, mode) if path else _temporary()
        try:
            self._load()
        except BaseException:
            self._file.close()
            raise

    def __contains__(self, index: int) -> bool:
        return index in self._spans

    def __len__(self) -> int:
        return len(self._spans)

    def _load(self) -> None:
        self._file.seek(0)
        first = self._file.readline()
        if not first.endswith(b"\n") and _MAGIC.startswith(first[: len(_MAGIC)]):  # new, or cut in its header
            return
        header = self._parse_header(first)
        start = self._file.tell()
        previous = start, start
        for line, end in self._lines():
            if receipt := _RECEIPT.fullmatch(line):
                index, checksum = map(int, receipt.groups())
                if _checksum(index, self._chunks(*previous)) == checksum:
                    self._spans[index], self._end = previous, end
                self._file.seek(end)
            previous, start = (start, end), end
        if self._spans:
            self.header, self._worth_keeping = header, True

    def _parse_header(self, line: bytes) -> dict[str, Any]:
        with contextlib.suppress(json.JSONDecodeError, UnicodeError, KeyError, TypeError, RecursionError):
            header: dict[str, Any] = json.loads(line)
            if (version := header["abreast_journal"]) > FORMAT:
                raise ConfigError(f"{self.path} has format {version}, and this Abreast reads {FORMAT}. Upgrade it.")
            if isinstance(header["seed"], int) and isinstance(header["run"], dict):
                return header
        raise ConfigError(f"{self.path} is damaged, or is not the journal of a batch. Move it away, or delete it.")

    def _lines(self) -> Iterator[tuple[bytes, int]]:
        """How each line begins, and the offset of its end. A result may be too large to hold."""
        while chunk := self._file.readline(_CHUNK):
            head = chunk[:32]
            while chunk and not chunk.endswith(b"\n"):
                chunk = self._file.readline(_CHUNK)
            yield head, self._file.tell()

    def _chunks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, _CHUNK):
            with self._lock:
                self._file.seek(offset)
                chunk = self._file.read(min(_CHUNK, end - offset))
            yield chunk

    def check(self, run: Mapping[str, Any]) -> None:
        """Raises, and changes nothing, if the results here follow from other values than these."""
        if not self.header:
            return
        theirs, ours = self.header["run"], json.loads(json.dumps(run))
        if differ := [key for key in ours if theirs.get(key) != ours[key]]:
            changes = "; ".join(f"{key} was {brief(theirs.get(key))}, and is {brief(ours[key])}" for key in differ)
            raise ConfigError(
                f"{self.path} holds {len(self)} results of another run, which is unfinished: {changes}. Run the "
                "command that began it, or name another output, or delete that file to start again."
            )

    def begin(self, run: Mapping[str, Any], model: str, seed: int | None) -> None:
        """Starts the run, or goes on with it. ``run`` holds all that the results follow from."""
        self.check(run)
        with self._writing():
            self._file.truncate(self._end)  # what follows the last whole result
            self._file.seek(self._end)
            if not self.header:
                seed = secrets.randbits(63) if seed is None else seed
                self.header = {"abreast_journal": FORMAT, "model": model, "seed": seed, "run": run}
                self._file.write(json.dumps(self.header).encode() + b"\n")
                self._sync()

    def append(self, index: int, pieces: Iterable[bytes], failed: bool) -> None:
        """A failed line gets no receipt, so that a resumed run tries it again."""
        with self._lock, self._writing():
            start, checksum = self._file.seek(0, os.SEEK_END), index
            for piece in pieces:
                self._file.write(piece)
                checksum = zlib.crc32(piece, checksum)
            self._file.write(b"\n")
            end = self._file.tell()
            if not failed:
                self._file.write(b"[%d, %d]\n" % (index, zlib.crc32(b"\n", checksum)))
            self._file.flush()
            self._spans[index] = start, end
            self._worth_keeping = self._worth_keeping or not failed
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                self._sync()

    def read(self, index: int) -> Iterator[bytes]:
        """A result, with its newline."""
        return self._chunks(*self._spans[index])

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return writing(self.path or f"A temporary file in {tempfile.gettempdir()}", self._fix)

    def _sync(self) -> None:
        self._file.flush()
        if self.path:
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    @property
    def resumable(self) -> bool:
        return self._worth_keeping and self.path is not None

    def finish(self) -> None:
        """Call it once all results are safe elsewhere."""
        self._worth_keeping = False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._worth_keeping:
                self._sync()
            elif self.path:
                if sys.platform == "win32":  # it cannot remove a file that is open
                    self._file.close()
                self.path.unlink()
        close_quietly(self._file)


class JournalInUse(ConfigError):
    pass


def _checksum(index: int, chunks: Iterable[bytes]) -> int:
    checksum = index
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _temporary() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(_CHUNK)


def _open_locked(path: Path, mode: int) -> IO[bytes]:
    """The lock is on the journal itself, so it leaves no file behind. The OS releases it however the process ends."""
    while True:
        file = open(path, "a+b", opener=functools.partial(os.open, mode=mode))  # noqa: SIM115
        if not _lock(file):
            file.close()
            raise JournalInUse(f"Another run is writing to {path}. Wait for it, or name another output.")
        with contextlib.suppress(FileNotFoundError):  # a run that has just finished has removed it
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()


def _lock(file: IO[bytes]) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(0)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error is of a file system without locks
        return not isinstance(error, BlockingIOError | PermissionError)
    return True
