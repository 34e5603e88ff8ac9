"""Refuses a link, a server, a file or an adapter that is given in the wrong place, with the command that works."""

import argparse
import os
import shlex
from pathlib import Path

from abreast.checkpoint import peft_config
from abreast.checkpoint.mistaken_names import Mistake, recognise
from abreast.core.errors import ConfigError
from abreast.options.config import EngineConfig
from abreast.options.names import SHORT_NAMES

_NEED_MORE = ("generate", "run-batch", "eval", "bench throughput")
"""The commands that need further flags."""


def check_names(args: argparse.Namespace, config: EngineConfig) -> None:
    for name in (config.model, *getattr(args, "others", ())):
        check_model(args.command, name)
    if config.tokenizer and (mistake := recognise(config.tokenizer)):
        raise _refusal(mistake, [args.command, config.model, "--tokenizer"])
    if config.lora_path:
        _check_adapter([args.command], config.model, "--lora-path", config.lora_path)
    elif _is_adapter(config.model):
        _check_base(args.command, config)
    for module in config.lora_modules or ():
        _check_adapter([args.command], config.model, "--lora-modules", module.path, f"{module.name}=")


def check_model(command: str, name: str) -> None:
    mistake = recognise(name)
    if mistake and mistake.is_server:
        words = ["bench serve", "--base-url"] if command.startswith("bench") else ["chat", "--url"]
        raise ConfigError(f"{mistake}. To use that server, run {_line(*words, mistake.given)}.")
    if mistake:
        raise _refusal(mistake, [command])
    if name.endswith((".yaml", ".yml")) and os.path.isfile(name) and command != "pull":
        raise ConfigError(f"{name} is a YAML file, and not a model. For its flags: {_line(command, '--config', name)}.")
    if not os.path.exists(name) and _is_adapter(adapter := name.partition("=")[2]):
        words = ["--lora-modules", name] if command == "serve" else ["--lora-path", adapter]
        raise ConfigError(f"{name} names a LoRA adapter. Give its flag too: {_line(command, 'MODEL', *words)}.")


def check_evaluated(args: argparse.Namespace) -> None:
    """To ``abreast eval``, a server is a model too."""
    given = {"--models": args.models, "--variants": args.variants, "--judge": [args.judge] if args.judge else []}
    for flag, name in ((flag, name) for flag, names in given.items() for name in names):
        if (mistake := recognise(name)) and not mistake.is_server:
            raise _refusal(mistake, [args.command, flag])
        if mistake and "://" not in name:
            raise ConfigError(f"{name} is a server's address. Give it as a URL: {_line('eval', flag, mistake.given)}.")
    for flag, dest in (("--lora-path", "engine.lora_path"), ("--peft-path", "model.peft_path")):
        if path := getattr(args, dest, None):
            _check_adapter([args.command, "--models"], args.models[0], flag, path)


def _check_adapter(start: list[str], model: str, flag: str, path: str, prefix: str = "") -> None:
    """``start`` is the command up to its model, and ``prefix`` is the NAME= before the path."""
    if mistake := recognise(path):
        words = () if _is_a_model("".join(mistake.words[:1])) else tuple(prefix + it for it in mistake.words[:1])
        raise _refusal(mistake._replace(words=words), [*start, model, flag])
    if not os.path.exists(path) and _is_adapter(folder := path.partition("=")[2]):
        raise ConfigError(f"{flag} takes the folder alone, with no name: {_line(*start, model, flag, folder)}.")
    if _is_a_model(path):
        problem = f"{path} is a whole model, and {flag} takes a LoRA adapter."
        if _is_adapter(model):
            raise ConfigError(f"{problem} Swap the two: {_line(*start, path, flag, prefix + model)}.")
        raise ConfigError(f"{problem} To run that model: {_line(*start, path)}.")


def _check_base(command: str, config: EngineConfig) -> None:
    """An adapter runs on the base that it names. That is often a folder of the machine on which it was trained."""
    from abreast.runner.adapters import on_its_base

    folder = Path(config.model).expanduser().absolute()
    base = peft_config.PeftConfig(folder).base and on_its_base(config, folder).model
    if not base or (base.startswith(("/", ".", "~")) and not os.path.exists(os.path.expanduser(base))):
        lack = f"its base, {base}, is not on this machine" if base else "it names no base"
        fix = _line(command, "MODEL", "--lora-path", config.model)
        raise ConfigError(f"{config.model} is a LoRA adapter, and {lack}. Give the base as MODEL: {fix}.")


def _is_a_model(name: str) -> bool:
    """A model's folder, a short name, or a name with a tag, as Ollama's models and GGUF files on the Hub have."""
    if os.path.exists(os.path.expanduser(name)):
        return "config.json" in (files := _files(name)) and peft_config.CONFIG not in files
    return name.lower() in SHORT_NAMES or (":" in name[2:] and not name.startswith(("/", ".", "~")))


def _is_adapter(name: str) -> bool:
    return peft_config.is_adapter(_files(name))


def _files(name: str) -> list[str]:
    folder = os.path.expanduser(name)
    return os.listdir(folder) if os.path.isdir(folder) else []


def _refusal(mistake: Mistake, start: list[str]) -> ConfigError:
    return ConfigError(f"{mistake}: {_line(*start, *mistake.words)}." if mistake.words else f"{mistake}.")


def _line(command: str, *words: str) -> str:
    """The user's other flags are not repeated, since one may be a key."""
    return f"`abreast {command} {shlex.join(words)}{' ...' if command in _NEED_MORE else ''}`"
