"""From what the user typed to a folder."""

import os
import re
from pathlib import Path

from abreast.checkpoint.hub import HubRepo
from abreast.checkpoint.mistaken_names import recognise
from abreast.checkpoint.old_files import refuse_other_layouts
from abreast.core.errors import CheckpointError, did_you_mean
from abreast.options.config import EngineConfig
from abreast.options.names import REFUSED, SHORT_NAMES

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_OLLAMA_NAME = re.compile(r"[a-z][a-z\d.-]*")


def locate(name: str, revision: str | None, config: EngineConfig) -> Path | HubRepo:
    """A folder wins over a short name, and a short name over a Hub id."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path.absolute()
    if os.path.exists(path) and name.lower() not in SHORT_NAMES:
        refuse_other_layouts(name, [path.name])
        other = f"{name} is a file. Give a GGUF file, or the folder that holds config.json"
        raise CheckpointError(f"{recognise(name) or other}.")
    if name.lower() in REFUSED:
        raise CheckpointError(f"{name} is {REFUSED[name.lower()]}")
    if mistake := recognise(name):
        raise CheckpointError(f"{mistake}.")
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(
            f"There is no folder {path.absolute()}.{_near_folder(path)} "
            "Give a local folder that holds config.json, or a Hub id such as owner/name."
        )
    hint = _near_folder(path) or did_you_mean(name, SHORT_NAMES if "/" not in name else SHORT_NAMES.values())
    if not hint and _OLLAMA_NAME.fullmatch(name):
        hint = f" If it is a name in Ollama's library, run `ollama pull {name}` first."
    not_local = f" There is no local folder {path.absolute()} either.{hint}"
    repo = SHORT_NAMES.get(name.lower(), name)
    return HubRepo(repo, revision, config.download_dir, config.hf_token, not_local if repo == name else "")


def _near_folder(path: Path) -> str:
    try:
        return did_you_mean(path.name, (entry.name for entry in path.parent.iterdir() if entry.is_dir()))
    except (OSError, ValueError):
        return ""
