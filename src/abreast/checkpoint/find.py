"""From what the user typed to a ``Checkpoint``."""

import os
from pathlib import Path

from abreast.checkpoint.base import Checkpoint
from abreast.checkpoint.folder import Folder
from abreast.checkpoint.gguf import files, ollama
from abreast.checkpoint.gguf.checkpoint import GgufCheckpoint
from abreast.checkpoint.gguf.hub import open_on_hub
from abreast.checkpoint.hub import HubRepo, OnlyGguf
from abreast.checkpoint.locate import locate
from abreast.checkpoint.mistaken_names import recognise
from abreast.checkpoint.old_files import has_only_gguf
from abreast.checkpoint.peft_config import is_adapter
from abreast.core.errors import CheckpointError, did_you_mean
from abreast.options.config import EngineConfig
from abreast.options.names import SHORT_NAMES

_HUB_HOSTS = "hf.co/", "huggingface.co/"
"""Ollama's names for the Hub's models begin so."""


def find_checkpoint(
    name: str, revision: str | None, config: EngineConfig, *needed: str, fetch: bool = True
) -> Checkpoint:
    """A path wins, then a short name, then a model of Ollama's, then a Hub id. Without a tag, owner/name is the Hub's.

    ``needed`` are the small files that a folder from the Hub must have.
    """
    path, tag = Path(os.path.expanduser(name)), None
    if not os.path.exists(path) and (mistake := recognise(name)):
        raise CheckpointError(f"{mistake}.")
    if files.is_gguf(path):
        if not os.path.lexists(path) and ":" not in name:
            near = did_you_mean(path.name, (it.name for it in path.parent.glob("*.gguf")))
            raise CheckpointError(
                f"There is no file {path.absolute()}.{near} For one on the Hub, give owner/repo:FILE."
            )
        if os.path.lexists(path):
            return GgufCheckpoint(path.absolute())
    if not os.path.exists(path) and name.lower() not in SHORT_NAMES:
        if (":" in name or name.count("/") != 1) and (found := ollama.find(name)):
            return found
        name, tag = _without_tag(name)
    place = locate(name, revision, config)
    wants_gguf = tag is not None or (config.load_format == "gguf" and "config.json" in needed)
    if isinstance(place, HubRepo):
        try:
            if not wants_gguf:
                return Folder(place.settings(*needed), place)
        except OnlyGguf as only:
            return open_on_hub(place, None, fetch, only.sizes)
        return open_on_hub(place, tag, fetch)
    present = os.listdir(place)
    if not wants_gguf and (not has_only_gguf(present) or is_adapter(present) or _serves_dummy(present, config, needed)):
        return Folder(place)
    if tag or not files.models_among(present):
        present += [str(it.relative_to(place)) for it in place.glob("*/*.gguf")]
    return GgufCheckpoint(place / files.choose(place, present, tag))


def _serves_dummy(present: list[str], config: EngineConfig, needed: tuple[str, ...]) -> bool:
    """Whether the folder has all that is wanted of it, since its weights are not."""
    return (config.load_format == "dummy" or "config.json" not in needed) and set(needed) <= set(present)


def _without_tag(name: str) -> tuple[str, str | None]:
    start, colon, tag = name.rpartition(":")
    start, tag = (start, tag) if colon and start and tag else (name, "")
    if os.path.isdir(os.path.expanduser(start)):
        return start, tag or None
    if tag and os.path.isfile(os.path.expanduser(start)):
        raise CheckpointError(f"{start} is a file, and only a folder or a repository takes a tag. Leave out ':{tag}'.")
    if "/" not in start and ((known := ollama.tags(start)) or tag):
        problem = f"{name} is no file or folder, and no model in a local Ollama store."
        if known:
            raise CheckpointError(f"{problem} Its store has {', '.join(f'{start}:{it}' for it in known)}.")
        raise CheckpointError(
            f"{problem} Run `ollama pull {name}`. The store must be readable; set OLLAMA_MODELS if it is elsewhere. "
            "A file on the Hub is owner/repo:Q4_K_M."
        )
    start = next((start.removeprefix(host) for host in _HUB_HOSTS if start.startswith(host)), start)
    return start, tag if tag not in ("", "latest") else None
