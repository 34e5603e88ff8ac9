"""Reads a checkpoint's or a user's text files, and says what is wrong with a file that cannot be read."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any

from abreast.core.errors import CheckpointError, ConfigError
from abreast.core.notices import notice

_POINTER = b"version https://git-lfs"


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
    encoding = json.detect_encoding(start)
    return "utf-8-sig" if encoding == "utf-8" else encoding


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
    from charset_normalizer import from_bytes

    # The library's ranking is a guess, which is often wrong for a short file. So it drops nothing, and Unicode wins.
    allowed = [unicode_encoding(data).removesuffix("-sig"), "gb18030"]
    readings = from_bytes(data, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False)
    reading = min(readings, key=lambda it: it.encoding == "gb18030", default=None)
    is_gbk = reading is not None and reading.encoding == "gb18030"
    if reading is None or (is_gbk and _is_garbled(str(reading))):
        line = data.decode(allowed[0], "replace").partition("\ufffd")[0].count("\n") + 1
        raise ConfigError(f"{path} is not UTF-8 text (see line {line}). Save it as UTF-8.")
    if is_gbk:
        notice(f"{path} is not UTF-8, and was read as GBK.")
    return str(reading).replace("\r\n", "\n").replace("\r", "\n")


def _is_garbled(text: str) -> bool:
    """Western code pages and damaged UTF-8 often decode as GBK too, but then mostly to characters that are rare."""
    wide = "".join(character for character in text if not character.isascii())
    return len(wide.encode("gb2312", "ignore")) < 2 * 0.95 * len(wide)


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
    return f"{path.name}:{status_stamp(status)}"


def status_stamp(status: os.stat_result) -> str:
    """A writer can put back the time of modification, but not the time of the last change of status."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
