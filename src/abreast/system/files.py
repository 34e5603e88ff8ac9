"""Reads a checkpoint's or a user's text files, and says what is wrong with a file that cannot be read or written."""

import codecs
import contextlib
import errno
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from abreast.core.errors import CheckpointError, ConfigError
from abreast.core.notices import notice

_POINTER = b"version https://git-lfs"
_AGAIN = "run the command again"
_WRITE_FIXES = {
    errno.ENOSPC: "Free some space on its disk",
    errno.EDQUOT: "Free some space, or raise your quota",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f)",
}


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        state = "is a link to a file that is gone" if path.is_symlink() else "is missing"
        return CheckpointError(f"{path} {state}. Download or copy it again.")
    return CheckpointError(f"{path} cannot be read ({error.strerror}). Check the file and its permissions.")


def unicode_encoding(start: bytes) -> str:
    """UTF-8, unless the first bytes say otherwise, as they do in files from Windows editors."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-be" if start[:1] == b"\0" else "utf-16-le" if start[1:2] == b"\0" else "utf-8-sig"


def read_user_bytes(path: Path) -> bytes:
    """A user's file, or stdin for ``-``."""
    try:
        return sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path.absolute()} cannot be read ({error.strerror}). Check the path.") from None


def read_user_text(path: Path) -> str:
    return decode_user_text(read_user_bytes(path), str(path))


def decode_user_text(data: bytes, path: str) -> str:
    """The text may also be in GBK, as Chinese Windows saves it."""
    try:
        text = data.decode(unicode_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if not _looks_like_gbk(data):
            raise ConfigError(f"{path} is not UTF-8 text (see line {line}). Save it as UTF-8.") from None
        notice(f"{path} is not UTF-8, and was read as GBK.")
        text = data.decode("gb18030")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _looks_like_gbk(data: bytes) -> bool:
    """Western code pages and damaged UTF-8 often decode as GBK too, but then mostly to characters that are rare."""
    try:
        wide = "".join(character for character in data.decode("gb18030") if not character.isascii())
    except UnicodeDecodeError:
        return False
    return len(wide.encode("gb2312", "ignore")) >= 2 * 0.95 * len(wide)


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


def read_text(path: Path) -> str:
    """A checkpoint's file."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_pointer(path, data)
    try:
        text = data.decode(unicode_encoding(data))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists() and not path.is_symlink():
        return {}
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno}). "
            "Fix it, or download it again."
        ) from None
    except CheckpointError:
        raise
    except (ValueError, RecursionError):
        raise CheckpointError(f"{path} nests too deeply, or holds a huge number. Download it again.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Download it again.")
    return value


def file_stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from None
    return f"{path.name}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
