"""The version of what is kept on disk is the code that made it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from abreast.system.children import PACKAGE


def source_files(patterns: Iterable[str]) -> list[Path]:
    """The patterns are relative to the package."""
    return [path for pattern in patterns for path in sorted(PACKAGE.glob(pattern))]


def source_digest(patterns: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_files(patterns))).hexdigest()
