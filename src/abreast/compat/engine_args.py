"""The keywords of ``LLM`` as an object, and as a script's own flags."""

import argparse
import dataclasses
import os
from typing import TYPE_CHECKING, Any, TypeVar

from abreast.cli.foreign_flags import add_foreign_flags
from abreast.compat.missing import attribute_error
from abreast.options.config import EngineConfig, check_names
from abreast.options.foreign import ENGINE_OPTIONS
from abreast.options.names import DEFAULT_MODEL

_Args = TypeVar("_Args", bound="EngineArgs")
_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)
_OWN = {field.name: field.default for field in dataclasses.fields(EngineConfig)}
_DEFAULTS = _OWN | dict.fromkeys(ENGINE_OPTIONS) | {"model": DEFAULT_MODEL, "disable_log_stats": False}
_NO_FLAG = ("backend", "chat_template", "deterministic", "device", "lora_modules", "lora_path", "num_threads", "task")
"""vLLM's EngineArgs lacks these, so a script may have flags of its own by their names."""


def _with_a_field_for_each_option(cls: type[_Args]) -> type[_Args]:
    cls.__annotations__ = dict.fromkeys(_DEFAULTS, Any)
    for name, default in _DEFAULTS.items():
        setattr(cls, name, default)
    return dataclasses.dataclass(init=False, repr=False)(cls)


@_with_a_field_for_each_option
class EngineArgs:
    """A dataclass with a field for each keyword of ``LLM``. The values are checked when an engine starts."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        check_names(options)
        vars(self).update(_DEFAULTS, model=model, **options)

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        """Each flag's value gets the name of its option, so ``LLM(**vars(args))`` works too."""
        from abreast.cli import flags

        own = [name for name in _OWN if name not in _NO_FLAG]
        flags.add_options(parser.add_argument_group("engine options"), EngineConfig, own, "")
        add_foreign_flags(parser, ENGINE_OPTIONS, "")
        parser.set_defaults(**{name: _DEFAULTS[name] for name in (*own, *ENGINE_OPTIONS)})
        return parser

    @classmethod
    def from_cli_args(cls: type[_Args], args: argparse.Namespace) -> _Args:
        return cls(**{name: value for name, value in vars(args).items() if name in _DEFAULTS and name not in _NO_FLAG})

    def __repr__(self) -> str:
        changed = {name: value for name, value in vars(self).items() if value != _DEFAULTS.get(name)}
        shown = (f"{name}={'...' if name == 'hf_token' else repr(value)}" for name, value in changed.items())
        return f"{type(self).__name__}({', '.join(shown)})"

    def __getattr__(self, name: str) -> Any:
        raise attribute_error(f"{type(self).__name__!r} object", name)

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...


class AsyncEngineArgs(EngineArgs):
    """The same, under the name that ``AsyncLLM.from_engine_args`` is usually given."""
