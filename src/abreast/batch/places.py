"""Where a batch's lines come from, where its results go, and where its journal lies meanwhile."""

import codecs
import contextlib
import errno
import http.client
import os
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from abreast.batch.journal import Journal, JournalInUse
from abreast.core.errors import ConfigError, one_line
from abreast.core.notices import notice
from abreast.system import disk_cache
from abreast.system.files import decode_user_text
from abreast.system.writes import close_quietly, writing, writing_stdout

Write = Callable[[Iterable[bytes]], None]
RESUME = "run the same command again; it goes on from the results that were finished"
_NETWORK_ERRORS = (OSError, ValueError, http.client.HTTPException)
_TIMEOUT_SECONDS = 300


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def without_query(url: str) -> str:
    """A signed URL has its secret there."""
    return url.partition("?")[0]


def download(url: str) -> str:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            data = response.read()
    except _NETWORK_ERRORS as error:
        raise ConfigError(f"{without_query(url)} cannot be fetched ({one_line(error)}). Check the URL.") from None
    return decode_user_text(data, without_query(url))


@dataclass(frozen=True)
class Output:
    """A file, a URL, or with neither, stdout."""

    path: Path | None = None
    url: str | None = None
    folder: Path | None = None
    """For a journal that cannot lie beside the results. The default is in the cache."""

    @property
    def is_stdout(self) -> bool:
        return self.path is None and self.url is None

    def journal_beside(self) -> Journal | None:
        """None unless the results go to a regular file, in a folder that takes another."""
        if self.path is None or (self.path.exists() and not self.path.resolve().is_file()):
            return None
        real = self.path.resolve()  # every name of the file leads to the same journal
        path = real.with_name(f"{real.name}.journal")
        with writing(path, RESUME):
            mode = (real.stat().st_mode & 0o666) | 0o600 if real.exists() else 0o666  # as private as the results
            try:
                return Journal(path, RESUME, mode)
            except OSError as error:
                if os.path.exists(path) or error.errno not in (
                    errno.EACCES,
                    errno.EPERM,
                    errno.EROFS,
                    errno.ENAMETOOLONG,
                ):
                    raise
        return None

    def journal_elsewhere(self, run: str) -> Journal:
        """It is named by the digest of its ``run``, so no other run finds it."""
        path = (self.folder or disk_cache.root() / "batches") / f"{run}.journal"
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            return Journal(path, RESUME)
        except JournalInUse:
            notice("this run cannot be resumed, since an identical one is running.", "Write the results to a file.")
        except OSError as error:
            notice(
                f"this run cannot be resumed, since {path.parent} cannot be written ({error.strerror}).",
                "Write the results to a file, or set ABREAST_CACHE_DIR.",
            )
        return temporary_journal()

    def opened(self) -> contextlib.AbstractContextManager[Write]:
        """Leaving it without an error means that the results are safe."""
        if self.url:
            return _uploading(self.url, self.folder)
        return _to_file(self.path) if self.path else contextlib.nullcontext(_to_stdout)


def temporary_journal() -> Journal:
    return Journal(None, "run the command again")


def _to_stdout(chunks: Iterable[bytes]) -> None:
    with writing_stdout(RESUME):
        sys.stdout.writelines(codecs.iterdecode(chunks, "utf-8"))  # a terminal has its own encoding


def _writer(file: IO[bytes], name: Path | str) -> Write:
    def write(chunks: Iterable[bytes]) -> None:
        with writing(name, RESUME):
            file.writelines(chunks)
            file.flush()

    return write


@contextlib.contextmanager
def _to_file(path: Path) -> Iterator[Write]:
    with writing(path, RESUME):
        file = path.open("wb")
    try:
        yield _writer(file, path)
        if path.is_file():
            with writing(path, RESUME):
                os.fsync(file.fileno())
    finally:
        close_quietly(file)


@contextlib.contextmanager
def _uploading(url: str, folder: Path | None) -> Iterator[Write]:
    name = f"A temporary file in {folder or tempfile.gettempdir()}"
    with writing(name, RESUME):
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    try:
        yield _writer(file, name)
        headers = {"Content-Length": str(file.tell()), "Content-Type": "application/octet-stream"}
        file.seek(0)
        try:
            request = urllib.request.Request(url, file, headers, method="PUT")
            urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS).close()
        except _NETWORK_ERRORS as error:
            raise ConfigError(
                f"The results cannot be uploaded to {without_query(url)} ({one_line(error)}). "
                f"Check the URL, and {RESUME}."
            ) from None
    finally:
        close_quietly(file)
