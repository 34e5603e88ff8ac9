"""Reads the small files of a checkpoint, and says what is wrong with one that cannot be read."""

import codecs
import json
from pathlib import Path
from typing import Any

from abreast.core.errors import CheckpointError

_POINTER = b"version https://git-lfs"


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        state = "is a link to a file that is gone" if path.is_symlink() else "is missing"
        return CheckpointError(f"{path} {state}. Download or copy it again.")
    return CheckpointError(f"{path} cannot be read ({error.strerror}). Check the file and its permissions.")


def read_text(path: Path) -> str:
    """UTF-8, or whatever a byte-order mark says, as Windows editors leave one."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_pointer(path, data)
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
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
            "Mend it, or download it again."
        ) from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Download it again.")
    return value
