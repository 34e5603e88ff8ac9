"""Finds a model in a local Ollama store, which is only read."""

import os
import re
from pathlib import Path
from typing import Any

from abreast.checkpoint.gguf.checkpoint import GgufCheckpoint
from abreast.core.errors import CheckpointError
from abreast.core.notices import notice
from abreast.system.files import read_json

_STORES = "~/.ollama/models", "/usr/share/ollama/.ollama/models"
"""A user's own, and that of the service which Ollama's installer sets up on Linux."""
_NAME = re.compile(r"((?:\w[\w.-]*/){0,2}\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_USUAL_PLACE = "registry.ollama.ai", "library"
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LAYER = "application/vnd.ollama.image."
_SAMPLING = {"repeat_penalty": "repetition_penalty"} | {it: it for it in ("temperature", "top_k", "top_p", "min_p")}


def stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [Path(os.path.expanduser(store)).absolute() for store in ([chosen] if chosen else _STORES)]


def _below(folder: Path, names: list[str]) -> Path | None:
    """Ollama's names are the same in any case."""
    try:
        for name in names:
            folder /= next(entry for entry in sorted(os.listdir(folder)) if entry.lower() == name.lower())
    except (OSError, StopIteration):
        return None
    return folder


def _place(name: str) -> list[str]:
    words = name.split("/")
    return ["manifests", *_USUAL_PLACE[: 3 - len(words)], *words]


def tags(name: str) -> list[str]:
    """Those under which the stores have a model of that name."""
    found = _NAME.fullmatch(name)
    folders = [_below(store, _place(found[1])) for store in stores()] if found else []
    return sorted({tag.name for folder in folders if folder for tag in folder.glob("*")})


def find(name: str) -> GgufCheckpoint | None:
    if found := _NAME.fullmatch(name):
        for store in stores():
            if (manifest := _below(store, [*_place(found[1]), found[2] or "latest"])) and manifest.is_file():
                return _open(name, store, manifest)
    return None


def _open(name: str, store: Path, manifest: Path) -> GgufCheckpoint:
    blobs: dict[str, Path] = {}
    layers: Any = read_json(manifest).get("layers") or []
    for layer in layers if isinstance(layers, list) else [None]:
        if not isinstance(layer, dict) or not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
            raise CheckpointError(f"{manifest} is no manifest of Ollama's. Run `ollama pull {name}` again.")
        blobs.setdefault(str(layer.get("mediaType")).removeprefix(_LAYER), store / "blobs" / f"sha256-{digest[1]}")
    if "model" not in blobs:
        raise CheckpointError(
            f"Ollama's {name} has no GGUF file in {store}: it runs in Ollama's cloud, or is kept in another format. "
            "Use a model that `ollama pull` downloads as GGUF, or one from the Hugging Face Hub."
        )
    if "adapter" in blobs:
        raise CheckpointError(
            f"Ollama's {name} has a LoRA adapter in GGUF, which is not read. Run its base, with the PEFT folder that "
            "the adapter was made from as lora_path."
        )
    if not blobs["model"].exists():
        raise CheckpointError(f"{blobs['model']}, the file of Ollama's {name}, is missing. Run `ollama pull {name}`.")
    stored = read_json(blobs["params"]) if "params" in blobs else {}
    sampling = {ours: stored[theirs] for theirs, ours in _SAMPLING.items() if theirs in stored}
    checkpoint = GgufCheckpoint(blobs["model"], sampling=sampling)
    remarks = [f"{name} is read from Ollama's store in {store}."]
    if "system" in blobs:
        remarks.append("Its system prompt is not applied: give it as a message.")
    if not checkpoint.has_template:
        remarks.append("Ollama's own template is not Jinja, so chat needs chat_template, or the original's tokenizer.")
    notice(" ".join(remarks))
    return checkpoint
