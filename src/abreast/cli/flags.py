"""Flags made from the definitions of the options."""

import argparse
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from abreast.api.sampling_params import SamplingParams
from abreast.batch.defaults import reply_params
from abreast.cli.foreign_flags import add_foreign_flags
from abreast.cli.metavars import metavar_of
from abreast.core.errors import ConfigError
from abreast.options.command import typed
from abreast.options.config import EngineConfig
from abreast.options.foreign import ENGINE_OPTIONS, Foreign
from abreast.options.kinds import SWITCH
from abreast.options.names import DEFAULT_MODEL, SHORT_NAMES

REPLY_FLAGS = (
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
)
_REPEATED = ("stop", "stop_token_ids", "api_key", "middleware")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _switch_or_text(text: str) -> bool | str:
    return {"true": True, "yes": True, "false": False, "no": False}.get(text.lower(), text)


def add_options(group: Any, owner: type, names: Collection[str], prefix: str) -> None:
    """A flag that is not given is absent from the parsed arguments, so the option's own default applies."""
    for field in dataclasses.fields(owner):
        if field.name not in names:
            continue
        kind = field.metadata["kind"]
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind is not SWITCH:
            parse = {"quantization": _none_or_text, "hf_token": _switch_or_text}.get(field.name)
            how = {"type": parse or typed(kind, checked=False), "metavar": metavar_of(field.name, kind)}
            how |= {"action": "append"} if field.name in _REPEATED else {}
            how |= {"nargs": "?", "const": True} if field.name == "hf_token" else {}
            how |= {"nargs": "+"} if field.name == "served_model_name" else {}
            how |= {"nargs": "+", "action": "extend"} if field.name == "lora_modules" else {}
        spellings = flag_of(field.name), *field.metadata["flags"]
        group.add_argument(
            *spellings, dest=prefix + field.name, default=argparse.SUPPRESS, help=field.metadata["doc"], **how
        )


def check_foreign_flags(args: argparse.Namespace, table: Mapping[str, Foreign]) -> None:
    for name, value in given(args, "foreign.").items():
        table[name].judge(flag_of(name), value, ConfigError)


def _none_or_text(text: str) -> str | None:
    return None if text == "None" else text


def add_engine_flags(
    parser: argparse.ArgumentParser, without: Collection[str] = (), default: str = DEFAULT_MODEL
) -> None:
    models = f"a Hub id, a folder, a GGUF file, an Ollama name, or one of {', '.join(SHORT_NAMES)} (default: {default})"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=models)
    add_engine_options(parser, without)


def add_engine_options(parser: argparse.ArgumentParser, without: Collection[str]) -> None:
    names = [field.name for field in dataclasses.fields(EngineConfig) if field.name not in without]
    add_options(parser.add_argument_group("engine options"), EngineConfig, names, "engine.")
    add_foreign_flags(parser, {name: it for name, it in ENGINE_OPTIONS.items() if name not in without}, "engine.")


def add_sampling_flags(parser: argparse.ArgumentParser, names: Collection[str], defaults: str = "") -> None:
    defaults = defaults or "They default to the model's generation config, and to the context that is left."
    add_options(parser.add_argument_group("sampling", defaults), SamplingParams, names, "sampling.")


def given(args: argparse.Namespace, prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in vars(args).items() if name.startswith(prefix)}


def named_model(args: argparse.Namespace) -> str | None:
    """As the first argument, or as --model."""
    first, flag = args.model, given(args, "engine.").get("model")
    if None not in (first, flag) and first != flag:
        raise ConfigError("The model is given twice, as an argument and as --model. Leave out one.")
    name: str | None = flag if first is None else first
    return _model_after_a_list(args) if name is None else name


def _model_after_a_list(args: argparse.Namespace) -> str | None:
    """A flag with several values takes all words that follow it, as in ``--cuda-graph-sizes 8 MODEL``."""
    for name, values in given(args, "engine.").items():
        is_list = name in ENGINE_OPTIONS and ENGINE_OPTIONS[name].many and isinstance(values, list)
        if is_list and len(values) > 1 and isinstance(last := values[-1], str) and last in args.command_line:
            return last
    return None


def engine_config(args: argparse.Namespace, **defaults: Any) -> EngineConfig:
    from abreast.cli import default_model, misplaced

    name = named_model(args)
    options = {**defaults, **given(args, "engine."), "model": DEFAULT_MODEL if name is None else name}
    config = EngineConfig.from_options(options)
    misplaced.check_names(args, config)
    if name is None and args.command in default_model.COMMANDS:
        default_model.introduce(args.command, config)
    return config


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for SamplingParams that the flags give, checked before the model loads."""
    options = {**given(args, "sampling."), "seed": given(args, "engine.").get("seed")}
    reply_params({}, options)
    return options
