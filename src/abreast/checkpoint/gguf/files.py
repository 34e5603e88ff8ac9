"""Which of a folder's or a repository's GGUF files make up the model."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from abreast.checkpoint.gguf.header import AGAIN, MAGIC, Header
from abreast.core.errors import CheckpointError, brief

USUAL = "Q4_K_M", "Q8_0"
"""What llama.cpp takes from a repository when no type is named."""
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII | re.DOTALL)
_COMPANION = re.compile(r"mmproj|imatrix[^-]*\.gguf$|^(mtp|eagle3|dflash)-|^\.", re.IGNORECASE)
"""A vision tower, a quantizer's statistics, a model that only drafts, or a hidden file."""


def is_gguf(path: Path) -> bool:
    """By its name, or else by its first bytes."""
    try:
        if not path.is_file() or path.suffix.lower() == ".gguf":
            return path.suffix.lower() == ".gguf" and not path.is_dir()
        with path.open("rb") as file:
            return file.read(4) == MAGIC
    except (OSError, ValueError):
        return False


def parts(name: str) -> list[str]:
    """All files of the model that this one is a part of."""
    if not (found := _PART.fullmatch(name)) or not int(found[3]):
        return [name]
    return [f"{found[1]}-{index + 1:05}-of-{found[3]}{found[4]}" for index in range(int(found[3]))]


def models_among(names: Collection[str]) -> list[str]:
    """Each by its first file."""
    files = (it for it in names if it.lower().endswith(".gguf") and not _COMPANION.search(os.path.basename(it)))
    return sorted({_PART.sub(r"\1-00001-of-\3\4", name) for name in files})


def _stem(name: str) -> str:
    return _PART.sub(r"\1\4", os.path.basename(name))[: -len(".gguf")]


def matching(models: Collection[str], tag: str) -> list[str]:
    """A tag is a file's name, or the words that end it, or else any words in it. Case does not count.

    So Q4_K_M is not UD-Q4_K_M while both are there, and Q6_K is never Q6_K_L, nor F16 BF16. Files whose names begin
    differently are different models, and all of them match.
    """
    if named := [it for it in models if tag.lower() in (it.lower(), os.path.basename(it).lower())]:
        return named
    for end in ("$", "[-.]"):
        pattern = re.compile(rf"(^|[-._]){re.escape(tag)}{end}", re.IGNORECASE)
        if found := {name: match for name in models if (match := pattern.search(_stem(name).lower()))}:
            plainest = min(found.values(), key=lambda match: len(match.string))
            if not all(match.string.startswith(plainest.string[: plainest.end(1)]) for match in found.values()):
                return list(found)
            return [name for name, match in found.items() if len(match.string) == len(plainest.string)]
    return []


def choose(where: object, names: Collection[str], tag: str | None) -> str:
    """The first file of one model. Of several without a tag, the one of the usual type."""
    if not (models := models_among(names)):
        if others := sorted(name for name in names if name.lower().endswith(".gguf")):
            fix = f"{others[0]} only goes with one. Download the model's own file."
        else:
            fix = f"Give it without ':{tag}'." if tag else "Leave out load_format='gguf'."
        raise CheckpointError(f"{where} holds no GGUF file of a language model. {fix}")
    found = next(filter(None, (matching(models, each) for each in ([tag] if tag else USUAL))), [])
    if len(found) == 1:
        return found[0]
    if len(models) == 1 and not tag:
        return models[0]
    problem = f"has no single GGUF file that matches {brief(tag)}" if tag else "holds several GGUF files"
    listed = ", ".join(models[:40]) + (", and more" if len(models) > 40 else "")
    raise CheckpointError(f"{where} {problem}. Name one, or its type, after a colon: {listed}.")


def joined(first: Path, read: Callable[[Path], Header]) -> Header:
    """The first file has the metadata, and each has some of the tensors."""
    paths = [first.with_name(name) for name in parts(first.name)]
    metadata, tensors = read(first)
    if not _says(metadata, "split.count", len(paths)) and not _says(metadata, "split.count", 0):
        raise CheckpointError(
            f"{first} is one of {brief(metadata['split.count'])} files of a model, which its name does not say. Keep "
            "them in one folder, under names such as model-00001-of-00003.gguf."
        )
    for index, path in enumerate(paths[1:], 1):
        more = read(path)
        if not _says(more.metadata, "split.no", index) or not tensors.keys().isdisjoint(more.tensors):
            raise CheckpointError(f"{path} is not part {index + 1} of the model that {first.name} begins. {AGAIN}")
        tensors |= more.tensors
    if not _says(metadata, "split.tensors.count", len(tensors)):
        raise CheckpointError(
            f"{first} and its other parts hold {len(tensors)} tensors, and should hold "
            f"{brief(metadata['split.tensors.count'])}. Download all of them again."
        )
    return Header(metadata, tensors)


def _says(metadata: dict[str, object], key: str, number: int) -> bool:
    value = metadata.get(key, number)
    return isinstance(value, int) and value == number
