"""Deletes a download, through the cache API of huggingface_hub. A user's own files and Ollama's are never deleted."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import psutil

from abreast.checkpoint.inventory import StoredModel, bytes_in, place_of
from abreast.core.errors import ConfigError, did_you_mean
from abreast.options.names import SHORT_NAMES

_KEPT = {
    "local": "is your own, and `abreast rm` never deletes such files",
    "ollama": "is in Ollama's store, which Abreast only reads: `ollama rm {}` deletes it",
}


def why_kept(model: StoredModel) -> str:
    return f"{model.name} {_KEPT[model.source].format(model.name)}."


def choose(name: str, models: Sequence[StoredModel]) -> StoredModel:
    """Only a whole name will do. As at a start, a path wins over a short name, and that over a Hub id."""
    place, path = place_of(name), os.path.expanduser(name)
    if os.path.isabs(path) or os.path.isdir(path) or (os.path.exists(path) and name.lower() not in SHORT_NAMES):
        found = [it for it in models if it.source == "local" and it.name == place]
        if not found and (owner := next((it for it in models if place in it.paths), None)):
            raise ConfigError(f"{name} belongs to {owner.name}. Give that name.")
        if not found and os.path.exists(path):
            raise ConfigError(f"{why_kept(StoredModel(place, 'local'))} It has no packed weights.")
    else:
        found = _named(name, models) or _named(name.removeprefix("hf.co/"), models)
    if len(found) > 1:
        raise ConfigError(f"{name} stands for several: {', '.join(it.name for it in found)}. Name each one to delete.")
    if not found:
        repo = name.partition(":")[0].lower()
        beside = [it.name for it in models if it.name.partition(":")[0].lower() == repo]
        hint = f" There is {', '.join(beside)}." if beside else did_you_mean(name, (it.name for it in models))
        raise ConfigError(f"There is no model {name} on this machine.{hint} `abreast list` shows the names.")
    if found[0].source != "hub" and not found[0].packed:
        raise ConfigError(f"{why_kept(found[0])} It has no packed weights.")
    return found[0]


def _named(name: str, models: Sequence[StoredModel]) -> list[StoredModel]:
    """A repository's id also stands for its GGUF models, if it has nothing else."""
    wanted = SHORT_NAMES.get(name.lower(), name).lower()
    exact = [it for it in models if it.name == name][:1]
    return exact or [it for it in models if wanted in _spellings(it)] or [it for it in models if wanted == _repo_id(it)]


def _repo_id(model: StoredModel) -> str | None:
    return model.name.partition(":")[0].lower() if model.source == "hub" else None


def _spellings(model: StoredModel) -> list[str]:
    name = model.name.lower()
    if model.gguf:
        return [name, *(f"{_repo_id(model)}:{it.lower()}" for it in (model.gguf, os.path.basename(model.gguf)))]
    return [name, name.removesuffix(":latest")]


def check_deletable(model: StoredModel) -> None:
    """A process that has the files open would keep their space, and could need them again."""
    folders = [item.folder for item in model.packed] + ([model.repo] if model.repo and not model.files else [])
    paths = {os.path.realpath(it.file_path) for it in model.files}
    paths |= {os.path.realpath(it) for it in model.repo.glob("blobs/*.incomplete")} if model.repo else set()
    inside = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
    for process in psutil.process_iter(["name", "open_files"]):
        if any(it.path in paths or it.path.startswith(inside) for it in process.info["open_files"] or ()):
            user = f"process {process.pid} ({process.info['name']})"
            raise ConfigError(f"{model.name} is in use by {user}. Stop that, and run this again.")
    if model.repo and model.repo.is_symlink():
        raise ConfigError(f"{model.repo} is a link that you made. Delete it, or the folder that it leads to, yourself.")
    if model.repo and not (os.access(model.repo, os.W_OK) and os.access(model.repo.parent, os.W_OK)):
        raise ConfigError(f"{model.name} cannot be deleted: {model.repo} may not be written. Check its permissions.")


def delete_download(model: StoredModel, others: Sequence[StoredModel]) -> int:
    """Returns the bytes that were freed. The last model of a repository takes the whole repository with it."""
    from huggingface_hub import scan_cache_dir

    assert model.repo
    cache = scan_cache_dir(model.repo.parent)
    # delete_revisions goes by commit, which a copy of the repository has too. So its empty plan is filled in here.
    nothing, links = cache.delete_revisions(), frozenset(it.file_path for it in model.files)
    if siblings := [it for it in others if it.repo == model.repo]:
        shared = {file.blob_path for it in siblings for file in it.files}
        blobs = {it.blob_path for it in model.files if _is_blob(it.blob_path, model.repo)} - shared
        plan = dataclasses.replace(nothing, refs=links, blobs=frozenset(blobs))  # refs are deleted before blobs
    else:
        plan = dataclasses.replace(nothing, repos=frozenset([model.repo]))
    before = bytes_in(model.repo.parent)
    plan.execute()
    if left := next((path for path in (*plan.repos, *plan.refs) if os.path.lexists(path)), None):
        raise ConfigError(f"{left} could not be deleted. Check its permissions.")
    return max(0, before - bytes_in(model.repo.parent))


def _is_blob(path: Path, repo: Path) -> bool:
    """A link in a snapshot may also lead to a user's own file."""
    return path.parent == repo / "blobs"
