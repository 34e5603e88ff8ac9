"""``abreast serve``. It takes the flags of ``vllm serve`` and of ZhiLight's api_server."""

import argparse
import dataclasses
import os
from typing import Any

from abreast.cli import flags
from abreast.cli.foreign_flags import add_foreign_flags
from abreast.core.errors import AbreastError, ConfigError, one_line
from abreast.core.notices import logger, notice
from abreast.options.foreign.server import SERVER_OPTIONS
from abreast.server.keys import check_joined_flags, chosen_keys, keys_and_models
from abreast.server.logs import server_log
from abreast.server.served import served_models
from abreast.server.settings import MAX_LOGPROBS, ServerConfig
from abreast.system.gpus import count_gpus

SUMMARY = "Serve models over OpenAI's, Anthropic's and Ollama's APIs, with a chat page."
_SERVER_OPTION_NAMES = [field.name for field in dataclasses.fields(ServerConfig)]
_RANKS = "tensor_parallel_size"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_options(parser.add_argument_group("server options"), ServerConfig, _SERVER_OPTION_NAMES, "server.")
    parser._option_string_actions["--api-key"].nargs = "+"  # it appends, so each flag's words stay together
    hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
    parser.add_argument("--model-path", dest="engine.model", **hidden)
    parser.add_argument("--tensor-parallel", dest=f"engine.{_RANKS}", type=int, **hidden)
    parser.add_argument("--environ", "--env", action="append", default=[], metavar="A=1;B=2", help="set variables")
    add_foreign_flags(parser, SERVER_OPTIONS)
    flags.add_engine_flags(parser, without=_SERVER_OPTION_NAMES)
    parser.add_argument("others", nargs="*", default=[], metavar="MODEL", help="further models, on the same port")


def run(args: argparse.Namespace) -> int:
    log_format = ServerConfig(log_format=getattr(args, "server.log_format", "text")).log_format
    with server_log(log_format):
        try:
            _serve(args)
        except Exception as error:
            if log_format != "json":
                raise
            expected = isinstance(error, AbreastError | OSError)
            logger.error("%s", error if isinstance(error, AbreastError) else one_line(error), exc_info=not expected)
            return 1
    return 0


def _serve(args: argparse.Namespace) -> None:
    flags.check_foreign_flags(args, SERVER_OPTIONS)
    _set_variables(args.environ)
    given = flags.given(args, "engine.")
    keys, models = keys_and_models(getattr(args, "server.api_key", ()), args.model is not None or "model" in given)
    check_joined_flags(args.command_line, [args.model, *args.others])
    if models:
        args.model, *args.others = models
    if (ranks := given.get(_RANKS)) in (-1, 0):  # in ZhiLight, -1 is all GPUs and 0 is off
        layers = given.get("pipeline_layers")
        stages = len(layers.split(",")) if layers else given.get("pipeline_parallel_size", 1)
        groups = max(1, given.get("data_parallel_size", 1) * stages)
        setattr(args, f"engine.{_RANKS}", max(1, count_gpus() // groups if ranks else 1))
    updating = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
    own = flags.given(args, "server.")
    config = ServerConfig(**{"allow_runtime_lora_updating": updating, **own, "api_key": chosen_keys(keys)})
    if config.api_key and len(config.api_key) > 1:
        notice(f"{len(config.api_key)} API keys are accepted.")
    if config.uds and own.keys() & {"host", "port"}:
        notice("--host and --port have no effect with --uds.")
    if not config.allowed_origins and (config.allow_credentials or config.allowed_methods or config.allowed_headers):
        notice("the other CORS flags have no effect without --allowed-origins.")
    if config.max_log_len is not None and not config.enable_log_requests:
        notice("--max-log-len has no effect: prompts are logged only with --enable-log-requests.")
    options = flags.engine_config(args, max_logprobs=MAX_LOGPROBS)
    served = served_models(options, config, args.others)
    if config.allow_runtime_lora_updating and not options.enable_lora:
        notice("no adapter can be loaded while it runs: that needs --enable-lora too.")
    from abreast.server.run import serve

    serve(served)


def _set_variables(settings: list[str]) -> None:
    names = []
    for number, setting in enumerate(filter(str.strip, ";".join(settings).split(";")), 1):
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not (name and equals):  # it may be part of a key, so it is not shown
            raise ConfigError(f'Part {number} of --environ sets no variable. Give NAME=VALUE, as in "A=1;B=2".')
        os.environ[name] = value
        names.append(name)
    if names:
        hint = " For int8 between ranks, use --tp-compress int8." if "REDUCE_TP_INT8_THRES" in names else ""
        notice(f"--environ has set {', '.join(names)}. ZhiLight's own variables have no effect.{hint}")
