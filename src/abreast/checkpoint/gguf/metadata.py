"""A GGUF file's settings, read by type. One that nothing has read is reported, since it may change the maths."""

from pathlib import Path
from typing import Any

import numpy as np

from abreast.checkpoint.gguf.header import AGAIN, Header
from abreast.checkpoint.gguf.rows import widened
from abreast.checkpoint.model_config import REQUIRED
from abreast.core.errors import CheckpointError, brief
from abreast.options.kinds import SWITCH, Kind, list_of, real, whole

Settings = dict[str, Any]
FACTOR_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_WIDEST, MOST_HEADS, _MOST_LAYERS, LONGEST = 1 << 20, 4096, 4096, 2**31 - 1
_COUNTS = list_of(whole(0, LONGEST), "a whole number, or one for each layer")
_SWITCHES = list_of(SWITCH, "True or False for each layer")
_IGNORED = (
    *("vocab_size", "tensor_data_layout", "attention.value_length", "attention.value_length_swa"),
    *("feed_forward_length", "expert_feed_forward_length", "expert_shared_count", "full_attention_interval"),
    *("rope.scaling.finetuned", "attention.recurrent_layers", "deepstack_mapping", "n_deepstack_layers"),
)
"""They change nothing for text, or the tensors' names and shapes say the same."""


class Metadata:
    """Keys are given without the architecture's name, with which they begin in the file."""

    def __init__(self, path: Path, header: Header, architecture: str, has_data: bool) -> None:
        self.path, self._tensors, self._prefix, self._has_data = path, header.tensors, f"{architecture}.", has_data
        self._values, self._read = header.metadata, {self._prefix + key for key in _IGNORED}
        self.blocks = self.count("block_count", most=min(_MOST_LAYERS, len(header.tensors)))
        self.layers = range(self.blocks - self.get("nextn_predict_layers", whole(0, self.blocks - 1), 0))
        """Without those that predict further tokens."""

    def get(self, key: str, kind: Kind, default: Any = REQUIRED) -> Any:
        self._read.add(key := self._prefix + key)
        if (value := self._values.get(key)) is None:
            if default is REQUIRED:
                raise CheckpointError(f"{self.path} lacks the key {key}. {AGAIN}")
            return default
        return kind.check(f"{key} in {self.path}", plain(value), CheckpointError)

    def count(self, key: str, default: Any = REQUIRED, most: int = _WIDEST) -> Any:
        """It may be listed by layer, with 0 for those that lack the part. All others must agree."""
        if len(counts := set(self.get(key, _COUNTS, REQUIRED if default is REQUIRED else [])) - {0}) > 1:
            raise self.unsupported(key, "which differs between layers")
        if not counts and default is not REQUIRED:
            return default
        return whole(1, most).check(f"{self._prefix}{key} in {self.path}", max(counts, default=0), CheckpointError)

    def by_layer(self, key: str) -> list[int]:
        counts = self.get(key, _COUNTS)
        return self._one_each(key, counts * self.blocks if len(counts) == 1 else counts)

    def switches(self, key: str) -> list[bool] | None:
        found = self.get(key, _SWITCHES, None)
        return None if found is None else self._one_each(key, found)

    def _one_each(self, key: str, values: list[Any]) -> list[Any]:
        if len(values) < len(self.layers):
            raise CheckpointError(f"{self._prefix}{key} in {self.path} does not list each layer. {AGAIN}")
        return values[: len(self.layers)]

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        """To llama.cpp, 0 is the same as none."""
        number = self.get(key, real(0, 1e30), default)
        return number if default is REQUIRED else number or default

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, SWITCH, default))

    def ignore(self, *keys: str) -> None:
        self._read.update(self._prefix + key for key in keys)

    def unsupported(self, key: str, why: str = "which Abreast does not implement for this architecture") -> Exception:
        value = brief(plain(self._values.get(key := self._prefix + key)))
        return CheckpointError(f"{self.path} sets {key} to {value}, {why}. Use another model.")

    def unread(self) -> Settings:
        """What may change the maths. Keys that begin with prism describe rotated weights."""
        keys = (key for key in self._values if key.startswith((self._prefix, "prism.")) and key not in self._read)
        return {key: value for key in keys if (value := plain(self._values[key]))}

    def has(self, tensor: str, layer: int | None = None) -> bool:
        """Without a layer: in any, or outside them."""
        layers = self.layers if layer is None else [layer]
        return tensor in self._tensors or any(f"blk.{index}.{tensor}" in self._tensors for index in layers)

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self._tensors:
            raise CheckpointError(f"{self.path} lacks the tensor {tensor}. {AGAIN}")
        return self._tensors[tensor].shape

    def factors(self, name: str) -> list[float]:
        """One of FACTOR_TENSORS. Before the file is downloaded, only their number is known."""
        if len(shape := self.shape(name)) != 1 or shape[0] > MOST_HEADS:
            raise CheckpointError(f"{self.path} holds {name} with the shape {list(shape)}. {AGAIN}")
        return plain(widened(self._tensors[name]).ravel()) if self._has_data else [1.0] * shape[0]


def plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    items = value[: 2 * _MOST_LAYERS]
    return [float(str(item)) for item in items] if value.dtype.kind == "f" else items.tolist()
