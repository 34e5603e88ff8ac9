"""The entry point: parses the command, and turns errors into a paragraph without a traceback."""

import io
import os
import sys
from collections.abc import Sequence

from abreast import __version__
from abreast.cli import bench, chat, generate
from abreast.cli.parser import Parser
from abreast.core.errors import AbreastError, one_line


def build_parser() -> Parser:
    parser = Parser(prog="abreast", description="Chat with, run and benchmark open language models.")
    parser.add_argument("--version", action="version", version=f"abreast {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in (chat, generate, bench):
        command.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if sys.stdout is None:  # closed, as by `>&-`
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal keeps its own encoding, and a pipe gets UTF-8
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    arguments = sys.argv[1:] if arguments is None else arguments
    args = build_parser().parse_args(arguments or ["--help"])
    try:
        status = int(args.run(args))
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has gone, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AbreastError, OSError) as error:
        print(f"abreast: error: {error if isinstance(error, AbreastError) else one_line(error)}", file=sys.stderr)
        return 1
    return status
