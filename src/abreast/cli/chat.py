"""``abreast chat``"""

import argparse

from abreast.batch.defaults import reply_params
from abreast.cli import flags

SUMMARY = "Talk to a model in the terminal. Piped input is taken a line at a time."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="the system prompt")
    flags.add_sampling_flags(parser, flags.REPLY_FLAGS)
    flags.add_engine_flags(parser, without=["lora_modules"])


def run(args: argparse.Namespace) -> int:
    config, options = flags.engine_config(args), flags.sampling_options(args)
    from abreast.chat.session import chat
    from abreast.engine.replicas import start_engine

    engine = start_engine(config, for_chat=True)
    return chat(engine, reply_params(engine.model.defaults.sampling, options), args.system)
