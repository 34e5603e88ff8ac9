"""A folder in the Hugging Face format as a ``Checkpoint``."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from abreast.checkpoint import bitsandbytes, old_files
from abreast.checkpoint.audit import audit
from abreast.checkpoint.base import Checkpoint
from abreast.checkpoint.gguf.files import models_among
from abreast.checkpoint.hub import HubRepo
from abreast.checkpoint.model_config import ModelConfig
from abreast.checkpoint.peft_config import last_saved
from abreast.checkpoint.quantized.schemes import Scheme, read_scheme
from abreast.checkpoint.tensors import choose_files
from abreast.core.errors import CheckpointError
from abreast.system.files import read_json
from abreast.weights.source import WeightSource
from abreast.weights.view import TensorNames, Weight


class Folder(Checkpoint):
    def __init__(self, path: Path, repo: HubRepo | None = None) -> None:
        self.path, self.revision, self.is_remote = path, path.name if repo else None, repo is not None
        self._repo, self._fetch_optional = repo, repo.optional_files(path) if repo else None
        self._scheme: Scheme | None = None

    def config(self, overrides: Mapping[str, Any] | None) -> ModelConfig:
        folder, path = self.path, self.path / "config.json"
        if not path.exists() and not path.is_symlink():
            old_files.refuse_other_layouts(folder, os.listdir(folder))
            hint = f" Did you mean {below}?" if (below := _model_below(folder)) else ""
            raise CheckpointError(
                f"{folder} holds no config.json. Give the folder of a model in the Hugging Face format, or a GGUF "
                f"file.{hint}"
            )
        return ModelConfig.flattened(read_json(path), path, overrides)

    def generation_config(self) -> tuple[Mapping[str, Any], Path]:
        path = self.path / "generation_config.json"
        return read_json(path, optional=True), path

    def find(self, name: str) -> Path | None:
        """A file that only some models have."""
        if self._fetch_optional:
            self._fetch_optional(name)
        path = self.path / name
        return path if path.exists() or path.is_symlink() else None

    def quantization(self, config: ModelConfig) -> Scheme | None:
        self._scheme = None if bitsandbytes.is_left_over(self.path, config) else read_scheme(self.path, config)
        return self._scheme

    def tokenizer(self) -> Path | None:
        present = os.listdir(self.path)
        old = () if "tokenizer.json" in present else old_files.tokenizer_files(present)
        return old_files.converted_tokenizer(self.path, old) if old else None

    def fetch(self, config: ModelConfig, weights: Iterable[Weight], names: TensorNames, download: bool) -> Checkpoint:
        if self._repo:
            self._repo.fetch_weights(self.path, download)
        return self

    def weights(
        self, config: ModelConfig, weights: Iterable[Weight], names: TensorNames, convert: bool
    ) -> WeightSource:
        stored = audit(self._weights_folder(convert), weights, names, self._scheme)
        stored.origin = str(self.path)
        return stored

    def _weights_folder(self, convert: bool) -> Path:
        folder, present = self.path, os.listdir(self.path)
        if choose_files(folder, present):
            return folder
        if names := old_files.bin_files(folder, present):
            return old_files.converted_weights(folder, names, convert)
        old_files.refuse_other_layouts(folder, present)
        return folder


def _model_below(folder: Path) -> Path | None:
    """A model's folder, else an adapter's, else a GGUF file."""
    if configs := sorted(folder.glob("*/config.json")) or sorted(folder.glob("snapshots/*/config.json")):
        return configs[0].parent
    files = models_among([str(it) for pattern in ("*/*.gguf", "snapshots/*/*.gguf") for it in folder.glob(pattern)])
    return last_saved(folder) or (Path(files[0]) if files else None)
