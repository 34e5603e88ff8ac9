"""What a start asks of a model's files, whatever their format."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from abreast.checkpoint.model_config import ModelConfig
from abreast.weights.source import WeightSource
from abreast.weights.view import TensorNames, Weight

BuiltTokenizer = tuple[Any, dict[str, Any]]
"""One of the tokenizers library, and the settings that its tokenizer_config.json would have."""


class Quantization(Protocol):
    @property
    def method(self) -> str: ...

    @property
    def bits(self) -> int | None: ...


class Checkpoint(Protocol):
    """The methods are in the order of a start."""

    path: Path
    """The folder, or the first GGUF file."""
    revision: str | None
    """The commit, if it is from the Hub."""
    is_remote: bool
    """Its weights may not have been downloaded."""

    def config(self, overrides: Mapping[str, Any] | None) -> ModelConfig: ...

    def generation_config(self) -> tuple[Mapping[str, Any], Path]:
        """With the file that it is from."""

    def quantization(self, config: ModelConfig) -> Quantization | None: ...

    def tokenizer(self) -> Path | BuiltTokenizer | None:
        """What stands in for a tokenizer.json in ``path``."""

    def fetch(self, config: ModelConfig, weights: Iterable[Weight], names: TensorNames, download: bool) -> "Checkpoint":
        """Downloads the weights. If the result is not this checkpoint, the start begins again with it."""

    def weights(
        self, config: ModelConfig, weights: Iterable[Weight], names: TensorNames, convert: bool
    ) -> WeightSource:
        """Audited: each weight has its tensors, and each tensor its use."""
