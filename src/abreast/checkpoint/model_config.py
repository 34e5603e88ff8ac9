"""config.json, read by type. Every value is checked, and an override that nothing reads is refused."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.core.errors import CheckpointError, ConfigError, brief, did_you_mean
from abreast.core.notices import notice
from abreast.options.kinds import MAPPING, SWITCH, Kind, real, whole

REQUIRED: Any = dataclasses.MISSING
_LARGEST = 2**31 - 1
_OF_THE_WHOLE_MODEL = "model_type", "eos_token_id", "tie_word_embeddings", "dtype", "torch_dtype"


class ModelConfig:
    def __init__(self, values: Mapping[str, Any], origin: Path | str, overrides: Mapping[str, Any] | None = None):
        self.stored = values
        self.overrides = overrides or {}
        self.origin = origin
        self.read: set[str] = set()
        self.defaults: dict[str, Any] = {}
        self.text_type: Any = None
        """The model_type of the language model, if its settings were nested."""
        self.max_model_len: int | None = None
        """The context that the user asked for. A RoPE may have other frequencies for a short one."""

    @classmethod
    def flattened(cls, values: Mapping[str, Any], origin: Path, overrides: Mapping[str, Any] | None) -> "ModelConfig":
        """A model that also takes images nests its language model's settings. An override may be nested or not."""
        outer, flat = dict(values), dict(overrides or {})
        inner, own = (
            MAPPING.check(f"text_config in {home}", layer.pop("text_config", None) or {}, CheckpointError)
            for layer, home in ((outer, origin), (flat, "hf_overrides"))
        )
        shared = {key: outer[key] for key in _OF_THE_WHOLE_MODEL if outer.get(key) is not None}
        config = cls(outer | inner | shared, origin, own | flat)
        config.text_type = inner.get("model_type")
        return config

    def with_defaults(self, **values: Any) -> "ModelConfig":
        """A family's own, which come before those that shared code gives."""
        self.defaults |= values
        return self

    def raw(self, key: str) -> Any:
        self.read.add(key)
        return self.overrides[key] if key in self.overrides else self.stored.get(key)

    def get(self, key: str, kind: Kind, default: Any = REQUIRED) -> Any:
        value = self.raw(key)
        if value is not None:
            return kind.check(f"{key} in {self._home(key)}", value, CheckpointError)
        if (default := self.defaults.get(key, default)) is REQUIRED:
            raise CheckpointError(f"{self.origin} lacks {key}. Add it there, or pass it in hf_overrides.")
        return default

    def nullable(self, key: str, kind: Kind, default: Any) -> Any:
        """A null turns it off, and only a missing key means the default."""
        return self.get(key, kind, None if key in self.stored or key in self.overrides else default)

    def count(self, key: str, default: int = REQUIRED, most: int = _LARGEST) -> int:
        return int(self.get(key, whole(1, most), default))

    def number(self, key: str, default: float = REQUIRED) -> float:
        return float(self.get(key, real(1e-30, 1e30), default))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, SWITCH, default))

    def refuse(self, key: str, *neutral: Any) -> None:
        """For a setting that would change the maths, and that no op implements."""
        value = self.raw(key)
        if value is not None and value not in neutral:
            raise CheckpointError(
                f"{self._home(key)} sets {key} to {brief(value)}, which changes the model's maths in a way that "
                f"Abreast does not implement. If the model does not use it, pass hf_overrides={{{key!r}: None}}."
            )

    def check_overrides(self) -> None:
        """Call it once everything has been read."""
        for key in self.overrides.keys() - self.read:
            if key not in self.stored:
                raise ConfigError(
                    f"hf_overrides sets {key!r}, which this model does not have.{did_you_mean(key, self.read)}"
                )
            notice(f"{key} in hf_overrides has no effect: it plays no part in inference.")

    def _home(self, key: str) -> Path | str:
        return "hf_overrides" if key in self.overrides else self.origin
