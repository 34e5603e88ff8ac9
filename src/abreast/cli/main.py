"""The entry point."""

import sys
from collections.abc import Sequence

from abreast import __version__
from abreast.cli import bench, cache, chat, doctor, evaluate, generate, run_batch, serve
from abreast.distributed import launch
from abreast.options.command import Parser, add_command, run_command


def build_parser() -> Parser:
    parser = Parser(prog="abreast", description="Chat with, serve, evaluate and benchmark open language models.")
    parser.add_argument("--version", action="version", version=f"abreast {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    modules = {"chat": chat, "generate": generate, "run-batch": run_batch, "serve": serve, "eval": evaluate}
    modules |= {"bench": bench, "doctor": doctor, "cache": cache, "launch": launch}
    for name, module in modules.items():
        module.add_arguments(add_command(commands, name, module.SUMMARY, module.run))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(build_parser(), sys.argv[1:] if arguments is None else arguments)
