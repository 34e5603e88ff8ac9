"""The models on this machine: downloads in the Hub's cache, Ollama's models, and whatever has packed weights."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from abreast.checkpoint import peft_config
from abreast.checkpoint.gguf import files, ollama
from abreast.core.errors import CheckpointError, ConfigError
from abreast.options.names import full_name
from abreast.system import cache_contents
from abreast.system.files import read_json

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo

_GGUF_TYPE = re.compile(r"[-._]((?:UD-)?(?:[IT]?Q\d\w*|B?F\d\d|[MN][XV]FP4\w*))(?:-\d{5}-of-\d{5})?\.gguf$", re.I)
_WEIGHTS = re.compile(r"(.*?)(?:-\d+-of-(\d+))?\.(?:safetensors|bin)")
_OLLAMA_PLACES = "registry.ollama.ai/library/", "registry.ollama.ai/"


@dataclass
class StoredModel:
    name: str
    """It starts the model."""
    source: Literal["hub", "ollama", "local"]
    size: int = 0
    """Of its download. A user's own files are not counted."""
    note: str = ""
    paths: set[str] = field(default_factory=set)
    """The folders or GGUF files from which it starts."""
    repo: Path | None = None
    """Its repository's folder in the Hub's cache, which other GGUF files of that repository share."""
    files: list["CachedFileInfo"] = field(default_factory=list)
    gguf: str | None = None
    """Its first file's name in the repository."""
    packed: list[cache_contents.Item] = field(default_factory=list)
    """All that Abreast has made of it, in its own cache."""

    @property
    def packed_size(self) -> int:
        return sum(item.size for item in self.packed)


def hub_cache(download_dir: str | None) -> Path:
    from huggingface_hub import constants

    return Path(download_dir or constants.HF_HUB_CACHE).expanduser().resolve()


def stored_models(download_dir: str | None) -> list[StoredModel]:
    models = [*_downloads(hub_cache(download_dir)), *_of_ollama()]
    for item in cache_contents.items():
        if item.model is None:
            continue
        place = place_of(item.model)
        owners = [it for it in models if place in it.paths or it.name.lower() == full_name(item.model)]
        if not owners and os.path.isabs(item.model):
            note = "" if os.path.exists(place) else "its files are gone"
            models.append(StoredModel(place, "local", note=note, paths={place}))
            owners = models[-1:]
        for owner in owners[:1]:
            owner.packed.append(item)
    return sorted(models, key=lambda it: (it.source, it.name.lower()))


def place_of(name: str) -> str:
    """One spelling for a path. A file keeps its own name, since one in the Hub's cache is a link."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    return os.path.realpath(path) if os.path.isdir(path) else os.path.join(os.path.realpath(path.parent), path.name)


def _downloads(cache: Path) -> Iterator[StoredModel]:
    from huggingface_hub import scan_cache_dir

    if not cache.exists():
        return
    if not cache.is_dir():
        raise ConfigError(f"{cache} is a file. Give the folder that holds the downloads.")
    sound = {repo.repo_path: repo for repo in scan_cache_dir(cache).repos}
    for folder in cache.glob("models--*"):
        if folder in sound:
            yield from _in_repo(sound[folder])
        elif folder.is_dir():
            name = folder.name.removeprefix("models--").replace("--", "/")
            snapshots = set(map(str, folder.glob("snapshots/*")))
            yield StoredModel(name, "hub", bytes_in(folder), "damaged or incomplete", snapshots, folder)


def _in_repo(repo: "CachedRepoInfo") -> Iterator[StoredModel]:
    """Each GGUF model, and all other files as one more model, unless they only go with the GGUF files."""
    held = [
        (it.file_path.relative_to(revision.snapshot_path).as_posix(), it)
        for revision in repo.revisions
        for it in revision.files
    ]
    names = {name for name, _ in held}
    ggufs = files.models_among(names)
    for first in ggufs:
        parts = files.parts(first)
        own = [it for name, it in held if name in parts]
        paths = {str(it.file_path) for it in own}
        note = "" if names.issuperset(parts) else "incomplete"
        name = f"{repo.repo_id}:{_tag(first, ggufs)}"
        yield StoredModel(name, "hub", _size(own), note, paths, repo.repo_path, own, first)
    if not ggufs or any(map(_WEIGHTS.fullmatch, names)):
        in_ggufs = {part for first in ggufs for part in files.parts(first)}
        own = [it for name, it in held if name not in in_ggufs]
        paths = {str(revision.snapshot_path) for revision in repo.revisions}
        unfinished = sum(path.stat().st_size for path in repo.repo_path.glob("blobs/*.incomplete"))
        yield StoredModel(repo.repo_id, "hub", _size(own) + unfinished, _state(names), paths, repo.repo_path, own)


def _tag(first: str, ggufs: Collection[str]) -> str:
    """Its type, such as Q4_K_M, unless that would choose another file."""
    found = _GGUF_TYPE.search(first)
    return found[1] if found and files.matching(ggufs, found[1]) == [first] else first


def _state(names: Collection[str]) -> str:
    shards = Counter((found[1], int(found[2] or 1)) for found in map(_WEIGHTS.fullmatch, names) if found)
    if not any(count >= expected for (_, expected), count in shards.items()):
        return "incomplete" if shards else "no weights"
    return "LoRA adapter" if peft_config.is_adapter(names) else ""


def _size(held: Collection["CachedFileInfo"]) -> int:
    """Revisions share the files that did not change."""
    return sum({it.blob_path: it.size_on_disk for it in held}.values())


def bytes_in(folder: Path) -> int:
    """Without what links lead to."""
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            total += path.stat().st_size if path.is_file() and not path.is_symlink() else 0
    return total


def _of_ollama() -> Iterator[StoredModel]:
    """Those that are one GGUF file. A manifest that cannot be read is Ollama's to report."""
    for store in ollama.stores():
        manifests = store / "manifests"
        for manifest in manifests.glob("*/*/*/*") if os.access(manifests, os.R_OK) else ():
            with contextlib.suppress(CheckpointError, OSError, LookupError, TypeError, AttributeError):
                layers = {it["mediaType"].rpartition(".")[2]: it["digest"] for it in read_json(manifest)["layers"]}
                blob = store / "blobs" / layers["model"].replace(":", "-")
                name = manifest.parent.relative_to(manifests).as_posix()
                name = next((name.removeprefix(it) for it in _OLLAMA_PLACES if name.startswith(it)), name)
                note = "has a GGUF adapter, and does not run" if "adapter" in layers else ""
                yield StoredModel(f"{name}:{manifest.name}", "ollama", blob.stat().st_size, note, {place_of(str(blob))})
