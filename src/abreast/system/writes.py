"""Checks where results will be written, and says what is wrong when a write fails."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from abreast.core.errors import ConfigError

_AGAIN = "run the command again"
_WRITE_FIXES = {
    errno.ENOSPC: "Free some space on its disk",
    errno.EDQUOT: "Free some space, or raise your quota",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f)",
}


def check_destination(path: Path | None, source: Path | None = None) -> None:
    """Checks the file that results will go to, before any work is done and without changing it."""
    if path is None:
        return
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Name a file for the results.")
    if not path.absolute().parent.is_dir():
        raise ConfigError(f"The results cannot go to {path}: there is no folder {path.absolute().parent}. Make it.")
    if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise ConfigError(f"The results cannot go to {path}: it may not be written. Choose another place.")
    if source is not None and path.is_file() and _is_read_from(path, source):
        raise ConfigError(f"{path} is the input too, and would be lost. Name another file for the results.")


def _is_read_from(path: Path, source: Path) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()) if str(source) == "-" else source.stat())
    except (OSError, ValueError):  # the source is no file
        return False


@contextlib.contextmanager
def writing(name: Path | str, then: str = _AGAIN) -> Iterator[None]:
    """Names the file and the fix if a write fails. ``then`` is what to do after the fix."""
    try:
        yield
    except BrokenPipeError:  # the reader has gone, which is no error
        raise
    except OSError as error:
        fix = _WRITE_FIXES.get(error.errno or 0, "Check its disk and its permissions")
        shown = name.absolute() if isinstance(name, Path) else name
        raise ConfigError(f"{shown} cannot be written ({error.strerror}). {fix}, and {then}.") from None


@contextlib.contextmanager
def writing_stdout(then: str = _AGAIN) -> Iterator[None]:
    """The same for stdout, which it flushes."""
    link = "/proc/self/fd/1"
    try:
        with writing("stdout", then):
            yield
            sys.stdout.flush()
    except ConfigError as error:
        target = f" ({os.readlink(link)})" if os.path.islink(link) else ""
        # Python flushes stdout as it exits, and would report the same failure with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise ConfigError(str(error).replace("stdout", f"stdout{target}", 1)) from None


def close_quietly(file: IO[bytes]) -> None:
    """For a file whose writes are flushed under ``writing``. Closing it would repeat one that failed."""
    with contextlib.suppress(OSError):
        file.close()
