"""What every command shares: flags in either spelling, and errors as a paragraph without a traceback."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from abreast.core.errors import AbreastError, did_you_mean, one_line
from abreast.options.kinds import Kind


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """``--max_model_len`` is ``--max-model-len``. Each command refuses unknown flags itself, to suggest one."""
        given, words = list(args or ()), []
        for word in given:
            flag, equals, value = word.partition("=")
            dashed = flag.replace("_", "-")
            words.append(dashed + equals + value if dashed in self._option_string_actions else word)
        parsed, unknown = super().parse_known_args(words, namespace)
        if unknown:
            flag = unknown[0].partition("=")[0]
            hint = did_you_mean(flag, self._option_string_actions) if flag.startswith("-") else ""
            self.error(f"{unknown[0]!r} is not an argument of this command.{hint}")
        for action in self._actions:
            if action.nargs == argparse.REMAINDER:  # another program's arguments stay as they were typed
                setattr(parsed, action.dest, given[len(given) - len(getattr(parsed, action.dest)) :])
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        end = "" if message.endswith((".", "?")) else "."
        self.exit(2, f"abreast: error: {message}{end} See `{self.prog} --help`.\n")


def add_command(commands: Any, name: str, summary: str, run: Callable[[argparse.Namespace], int]) -> Any:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    return parser


def typed(kind: Kind, checked: bool = True) -> Callable[[str], Any]:
    """An argparse ``type``."""

    def parse(text: str) -> Any:
        try:
            value = kind.from_text(text)
            return kind.convert(value) if checked else value
        except (ValueError, TypeError, OverflowError):
            raise argparse.ArgumentTypeError(f"must be {kind.expects}, not {text!r}") from None

    return parse


def run_command(parser: Parser, arguments: Sequence[str]) -> int:
    if sys.stdout is None:  # closed, as by `>&-`
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal keeps its own encoding, and a pipe gets UTF-8
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    args = parser.parse_args(arguments or ["--help"])
    args.command_line = list(arguments)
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
