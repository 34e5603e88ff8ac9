"""The entry point."""

import sys
from collections.abc import Sequence

from abreast import __version__
from abreast.cli import bench, cache, chat, completion, doctor, evaluate, generate, models, run_batch, serve
from abreast.cli.parser import CommandParser
from abreast.distributed import launch
from abreast.options.command import add_command, run_command

_WITH_CONFIG = ("chat", "generate", "run-batch", "serve", "eval", "bench", "doctor")


def build_parser() -> CommandParser:
    parser = CommandParser(prog="abreast", description="Chat with, serve, evaluate and benchmark open language models.")
    parser.add_argument("--version", "-v", action="version", version=f"abreast {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in {"chat": chat, "generate": generate, "run-batch": run_batch, "serve": serve}.items():
        module.add_arguments(add_command(commands, name, module.SUMMARY, module.run))
    models.add_commands(commands)
    modules = {"eval": evaluate, "bench": bench, "doctor": doctor, "cache": cache, "launch": launch}
    for name, module in (modules | {"completion": completion}).items():
        module.add_arguments(add_command(commands, name, module.SUMMARY, module.run))
    for name in _WITH_CONFIG:
        for command in parser.subcommands[name].walk():
            if not command.subcommands:
                command.add_config_flag()
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    completion.answer_the_shell(parser)
    return run_command(parser, sys.argv[1:] if arguments is None else arguments)
