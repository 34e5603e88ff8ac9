"""Folders from before safetensors and tokenizer.json, and layouts that are only recognised.

Old files are converted once, into the cache, by a child process. So torch and transformers stay out of the engine's.
"""

import hashlib
import importlib.util
import os
import subprocess
from collections.abc import Collection
from pathlib import Path

from abreast.checkpoint import own_tokenizers
from abreast.checkpoint.tensors import listed_files
from abreast.core.errors import CheckpointError, WeightsNotReady, one_line
from abreast.core.notices import notice
from abreast.system import disk_cache
from abreast.system.children import python_command
from abreast.system.files import file_stamp, refuse_pointer, unreadable

BIN, BIN_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_TOKENIZERS: tuple[tuple[str, ...], ...] = (
    ("tokenizer.model",),
    ("vocab.json", "merges.txt"),
    ("tiktoken.model",),
    ("tekken.json",),
    ("vocab.txt",),  # BERT
    ("sentencepiece.bpe.model",),  # XLM-RoBERTa
)


def has_only_gguf(names: Collection[str]) -> bool:
    """Many repositories of GGUF files have a config.json too."""
    own = (name for name in names if "/" not in name)
    has_others = any(name.endswith(".safetensors") or name in (BIN, BIN_INDEX) for name in own)
    return not has_others and any(name.lower().endswith(".gguf") for name in names)


def refuse_other_layouts(where: object, names: Collection[str]) -> None:
    if "params.json" in names:
        raise CheckpointError(
            f"{where} is in Mistral's or Meta's original layout (params.json), which is not read. Use the model's "
            "Hugging Face form, such as meta-llama/Llama-2-7b-chat-hf, or convert it with transformers' "
            "convert_llama_weights_to_hf or convert_mistral_weights_to_hf."
        )


def bin_files(folder: Path, present: Collection[str]) -> list[str]:
    return [BIN] if BIN in present else listed_files(folder / BIN_INDEX) if BIN_INDEX in present else []


def tokenizer_files(present: Collection[str]) -> tuple[str, ...]:
    return next((names for names in _TOKENIZERS if all(name in present for name in names)), ())


def require(where: object, what: str, *packages: str) -> None:
    if missing := [name for name in packages if not _is_installed(name)]:
        raise CheckpointError(
            f"{where} has only {what}, and reading that needs {' and '.join(missing)}. "
            f"Run `pip install {' '.join(missing)}`."
        )


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec("google.protobuf" if package == "protobuf" else package) is not None
    except ModuleNotFoundError:  # there is no package of Google's at all
        return False


def converted_weights(folder: Path, names: list[str], convert: bool) -> Path:
    """A folder of safetensors files."""
    return _convert("weights", folder, names, names[0], ("torch",), convert)


def converted_tokenizer(folder: Path, names: Collection[str]) -> Path:
    """A tokenizer.json. A tokenizer_config.json beside it has settings that win over the folder's."""
    needs = ["transformers", *(("sentencepiece", "protobuf") if any(it.endswith(".model") for it in names) else ())]
    if own := own_tokenizers.format_of(folder, names):
        needs = list(own.needs)
    settings = [name for name in ("tokenizer_config.json", "added_tokens.json") if (folder / name).exists()]
    return _convert("tokenizer", folder, [*names, *settings], " and ".join(names), needs) / "tokenizer.json"


def _convert(kind: str, folder: Path, names: list[str], what: str, needs: Collection[str], now: bool = True) -> Path:
    for path in (folder / name for name in names):
        try:
            with path.open("rb") as file:
                refuse_pointer(path, file.read(32))
        except OSError as error:
            raise unreadable(path, error) from None
    stamps = " ".join(file_stamp(folder / name) for name in names)
    entry = disk_cache.Entry("converted", f"{kind} {folder}", hashlib.sha256(stamps.encode()).hexdigest())
    try:
        with entry.lock():
            if (sizes := entry.notes()) is not None and sizes == _sizes(entry.folder):
                return entry.folder
            require(folder, what, *needs)
            if not now:
                raise WeightsNotReady(f"{folder / names[0]} has not been converted yet, which the first start does.")
            notice(f"converting {folder / names[0]}, once.")
            with entry.building(f"the {kind} of {folder}") as (scratch, notes):
                command = python_command("abreast.checkpoint.convert", kind, str(folder), str(scratch), *names)
                done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
                if done.returncode:
                    said = (done.stderr.strip().splitlines() or [f"its converter ended with {done.returncode}"])[-1]
                    raise CheckpointError(f"{folder / names[0]} cannot be converted: {one_line(said, 500)}.")
                notes.update(_sizes(scratch))
    except OSError as error:
        raise CheckpointError(
            f"{folder / names[0]} must be converted, and {disk_cache.root()} cannot hold that ({error.strerror}). "
            "Set ABREAST_CACHE_DIR to a writable folder with room."
        ) from None
    return entry.folder


def _sizes(folder: Path) -> dict[str, str]:
    """With the times of change, so that a damaged file is seen."""
    names = (name for name in os.listdir(folder) if name != disk_cache.MANIFEST)
    return {name: f"{(status := (folder / name).stat()).st_size} {status.st_mtime_ns}" for name in names}
