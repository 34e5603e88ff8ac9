"""``abreast chat``"""

import argparse
import os
import re
from typing import TYPE_CHECKING

from abreast.batch.defaults import reply_params, temperature
from abreast.cli import flags
from abreast.core.errors import ConfigError

if TYPE_CHECKING:
    from abreast.chat.model import ChatModel

SUMMARY = "Talk to a model in the terminal. Piped input is taken a line at a time."
_KEY_VARIABLES = ("ABREAST_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")
_SENT_TO_A_SERVER = ("model", "seed")
"""The engine's options that a request can carry."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    add("--url", "--base-url", metavar="URL", help="talk to this OpenAI-compatible server; MODEL is then a name there")
    add("--api-key", metavar="KEY", help=f"that server's key (default: {', or '.join(_KEY_VARIABLES)})")
    add("--model-name", dest="engine.model", default=argparse.SUPPRESS, help=argparse.SUPPRESS)  # as in vllm chat
    flags.add_sampling_flags(parser, flags.REPLY_FLAGS)
    flags.add_engine_flags(parser, without=["lora_modules"])


def run(args: argparse.Namespace) -> int:
    model = _local(args) if args.url is None else _remote(args)
    from abreast.chat.session import chat

    return chat(model, args.system)


def _local(args: argparse.Namespace) -> "ChatModel":
    if args.api_key is not None:
        raise ConfigError("--api-key is for a running server. Add its --url. For a gated model, use --hf-token.")
    options, config = flags.sampling_options(args), flags.engine_config(args)
    from abreast.chat.local import LocalModel
    from abreast.engine.replicas import start_engine

    engine = start_engine(config, for_chat=True)
    return LocalModel(engine, reply_params(engine.model.defaults.sampling, options))


def _remote(args: argparse.Namespace) -> "ChatModel":
    from abreast.chat.remote import RemoteModel

    if others := [flags.flag_of(name) for name in flags.given(args, "engine.") if name not in _SENT_TO_A_SERVER]:
        raise ConfigError(
            f"With --url no model is loaded here, so {' and '.join(others)} cannot work. Give such flags to "
            "`abreast serve`. A served model or adapter is chosen by its name, as in `abreast chat NAME --url URL`."
        )
    options = flags.sampling_options(args)
    url = f"http://{args.url}" if re.fullmatch(r"localhost|[^/]+:\d+(/.*)?", args.url) else args.url
    key = args.api_key if args.api_key is not None else next(filter(None, map(os.environ.get, _KEY_VARIABLES)), "")
    model = RemoteModel(url, key.strip(), flags.named_model(args))
    if model.defaults is not None:  # so that it replies as it would here
        options["temperature"] = temperature(model.defaults, options)
    model.sample_with(options)
    return model
