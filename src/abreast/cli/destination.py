"""Checks a file that results will go to, before any work is done and without touching what it holds."""

import os
from pathlib import Path

from abreast.core.errors import ConfigError


def check_destination(path: Path | None, source: Path | None = None) -> None:
    if path is None:
        return
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Name a file for the results.")
    if not path.absolute().parent.is_dir():
        raise ConfigError(f"The results cannot go to {path}: there is no folder {path.absolute().parent}. Make it.")
    if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise ConfigError(f"The results cannot go to {path}: it may not be written. Choose another place.")
    if source is not None and source.is_file() and path.exists() and path.samefile(source):
        raise ConfigError(f"{path} is the input too, and would be lost. Name another file for the results.")
