"""A GGUF model as a ``Checkpoint``."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from abreast.checkpoint.base import BuiltTokenizer, Checkpoint
from abreast.checkpoint.gguf.architectures import ARCHITECTURES
from abreast.checkpoint.gguf.audit import Audit
from abreast.checkpoint.gguf.files import joined, parts
from abreast.checkpoint.gguf.header import Header, read_header
from abreast.checkpoint.gguf.metadata import Metadata
from abreast.checkpoint.gguf.ollama_layout import as_llama_cpp_writes
from abreast.checkpoint.gguf.tokenizer import build_tokenizer, end_ids
from abreast.checkpoint.gguf.weights import GgufWeights
from abreast.checkpoint.model_config import ModelConfig
from abreast.checkpoint.quantized.ggml import GgmlType
from abreast.core.errors import CheckpointError, brief
from abreast.core.notices import notice
from abreast.core.sizes import format_size
from abreast.weights.source import WeightSource
from abreast.weights.view import TensorNames, Weight

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}
_FLOATS = {"f16": "float16", "f32": "float32"}
_NO_MODELS = {
    "mmproj": "is a vision or audio tower. Give the language model's file, which lies beside it",
    "adapter": "is a LoRA adapter in GGUF, which is not read. Use the PEFT folder that it was made from",
    "imatrix": "holds a quantizer's statistics. Give a model's file",
}


class _Quantization(NamedTuple):
    method: str
    bits: int | None


class GgufCheckpoint(Checkpoint):
    def __init__(
        self,
        path: Path,
        revision: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        remote: tuple[Callable[[Path], Header], Callable[[bool], Checkpoint]] | None = None,
    ) -> None:
        """``sampling`` wins over the file's. ``remote`` reads a file's header from afar, and downloads the model."""
        self.path, self.revision, self.is_remote = path.with_name(parts(path.name)[0]), revision, remote is not None
        self._sampling, self._remote = sampling or {}, remote
        self._header = as_llama_cpp_writes(self.path, joined(self.path, remote[0] if remote else read_header))
        self._predicting = range(0)

    @property
    def has_template(self) -> bool:
        return "tokenizer.chat_template" in self._header.metadata

    def _architecture(self) -> str:
        metadata = self._header.metadata
        name = metadata.get("general.architecture")
        if role := _NO_MODELS.get("mmproj" if str(name) == "clip" else str(metadata.get("general.type"))):
            raise CheckpointError(f"{self.path} {role}.")
        if not isinstance(name, str) or name not in ARCHITECTURES:
            raise CheckpointError(
                f"{self.path} has the architecture {brief(name)}, which is not supported. Use a model of one of these: "
                f"{', '.join(sorted(ARCHITECTURES))}."
            )
        return name

    def config(self, overrides: Mapping[str, Any] | None) -> ModelConfig:
        name = self._architecture()
        metadata = Metadata(self.path, self._header, name, not self.is_remote)
        values = ARCHITECTURES[name].settings(metadata) | {"eos_token_id": end_ids(self._header.metadata)}
        values["dtype"] = _FLOATS.get(self._usual_kind().dtype)
        config = ModelConfig.flattened(values | (unread := metadata.unread()), self.path, overrides)
        for key in unread:
            config.refuse(key)
        self._predicting = range(len(metadata.layers), metadata.blocks)
        return config

    def _usual_kind(self) -> GgmlType:
        """The type that most weights have."""
        counts: Counter[GgmlType] = Counter()
        for tensor in self._header.tensors.values():
            counts[tensor.kind] += math.prod(tensor.shape)
        return counts.most_common(1)[0][0]

    def generation_config(self) -> tuple[Mapping[str, Any], Path]:
        stored = {ours: self._header.metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
        return stored | dict(self._sampling), self.path

    def quantization(self, config: ModelConfig) -> _Quantization:
        held = self._usual_kind().bits_held
        return _Quantization("gguf", None if held >= 16 else 8 if held > 6 else 4)

    def tokenizer(self) -> BuiltTokenizer:
        return build_tokenizer(self.path, self._header.metadata)

    def fetch(self, config: ModelConfig, weights: Iterable[Weight], names: TensorNames, download: bool) -> Checkpoint:
        if self._remote is None:
            return self
        self.weights(config, weights, names, download)  # the header alone shows whether they would fit
        return self._remote[1](download)

    def weights(
        self, config: ModelConfig, weights: Iterable[Weight], names: TensorNames, convert: bool
    ) -> WeightSource:
        tensors, kind = self._header.tensors, ARCHITECTURES[self._architecture()]
        audit = Audit(self.path, tensors, kind, {**config.stored, **config.overrides})
        layouts = audit.layouts(weights, names, self._predicting)
        widened = [tensor for tensor in tensors.values() if tensor.kind.widened]
        for each in (kinds := {tensor.kind for tensor in widened}):
            each.require()
        if widened:
            stored = format_size(sum(tensor.size for tensor in widened))
            held = format_size(int(sum(math.prod(it.shape) * it.kind.bits_held for it in widened) / 8))
            listed = " and ".join(sorted(each.name for each in kinds))
            notice(f"the tensors of type {listed} take {stored} in the file, and are widened to {held} in memory.")
        return GgufWeights(str(self.path), layouts, tensors)
