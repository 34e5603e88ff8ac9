"""The option that names LoRA adapters, in each of vLLM's forms."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from abreast.core.errors import ConfigError, brief
from abreast.options.kinds import PATH, TEXT, Kind


class LoraModule(NamedTuple):
    name: str
    path: str
    base_model_name: str | None = None
    """What a server lists as its parent."""


def _module(given: Any) -> LoraModule:
    if isinstance(given, str):
        given = json.loads(given) if given.lstrip().startswith("{") else given.split("=", 1)
    name, path, base = LoraModule(**given) if isinstance(given, Mapping) else LoraModule(*given)
    return LoraModule(TEXT.convert(name), PATH.convert(path), base and TEXT.convert(base))


def _modules(given: Any) -> tuple[LoraModule, ...]:
    listed = [given] if isinstance(given, str) else given.items() if isinstance(given, Mapping) else given
    modules = tuple(map(_module, listed))
    names = [module.name for module in modules]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f"lora_modules has two adapters called {brief(twice)}. Give each a name of its own.")
    return modules


LORA_MODULES = Kind('a list of name=path, or of {"name": ..., "path": ..., "base_model_name": ...}', _modules)
