"""Variants of a model, as ``--variants`` names them. Each keeps the base's prompts and sampling."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from abreast.checkpoint.peft_config import is_adapter
from abreast.core.errors import AbreastError, ConfigError
from abreast.evaluate.model_specs import ModelSpec, distinct
from abreast.options.config import EngineConfig

_QUANTIZATIONS = ("int8", "int4")
_HINT = " A variant is int8, int4, a model such as a GGUF file, an adapter, or engine options such as dtype=float32."


def with_variants(specs: Sequence[ModelSpec], names: Sequence[str], parse: Callable[[str], Any]) -> list[ModelSpec]:
    """``parse`` reads an option's value."""
    if not names:
        return list(specs)
    if len(bases := [spec for spec in specs if not spec.base]) != 1 or bases[0].endpoint:
        raise ConfigError("--variants are of one model that is loaded here. Name only that one after --models.")
    return distinct([*specs, *(_variant(bases[0], name, parse) for name in dict.fromkeys(names))])


def _variant(base: ModelSpec, name: str, parse: Callable[[str], Any]) -> ModelSpec:
    path, pairs = os.path.expanduser(name), [word.partition("=") for word in name.split(",")]
    changes: dict[str, Any]
    if name in _QUANTIZATIONS:
        changes = {"quantization": name}
    elif not os.path.exists(path) and all(key.replace("-", "_").isidentifier() and equals for key, equals, _ in pairs):
        changes = {key.replace("-", "_"): parse(value) for key, _, value in pairs}
    elif os.path.isdir(path) and is_adapter(os.listdir(path)):
        changes = {"lora_path": path}
    else:
        changes = {"model": name, "quantization": None, "revision": None, "load_format": None}
    given = {field.name: getattr(base.config, field.name) for field in dataclasses.fields(EngineConfig)}
    try:
        config = EngineConfig.from_options(given | changes)
    except AbreastError as error:
        raise ConfigError(f"In the variant {name}, {error}") from None
    called = name if "model" in changes and name != base.name else f"{base.name} + {name}"
    return dataclasses.replace(base, name=called, config=config, base=base.name, hint=_HINT)
