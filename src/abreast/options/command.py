"""What every command shares: flags in either spelling, and errors as a paragraph without a traceback."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from abreast.core.errors import AbreastError, did_you_mean, one_line
from abreast.options.kinds import Kind

_SECRET = re.compile(r"api.key|hf.token|header|environ")
"""In the flags whose values may hold a key."""
_KEY_LIKE = re.compile(
    r"\bsk-|\bhf_\w{20}|bearer|(key|token|secret|password)\W*[:=]|://\S*@|[a-z\d]{24}", re.IGNORECASE
)
_FLAG = re.compile(r"--?[a-zA-Z][\w.-]{0,60}")


class Parser(argparse.ArgumentParser):
    """Its errors never show a value that may be a key, since they end up in logs."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """``--max_model_len`` is ``--max-model-len``. Each command refuses unknown flags itself, to suggest one."""
        given = list(args or ())
        words = [self.respelled(word) for word in given]
        self._refuse_keys_with_a_dash(words)
        parsed, unknown = super().parse_known_args(words, namespace)
        if unknown:
            self.error(self._unknown(unknown, words))
        for action in self._actions:
            if action.nargs == argparse.REMAINDER:  # another program's arguments stay as they were typed
                setattr(parsed, action.dest, given[len(given) - len(getattr(parsed, action.dest)) :])
        return parsed, unknown

    def respelled(self, word: str) -> str:
        flag, equals, value = word.partition("=")
        dashed = flag.replace("_", "-")
        return dashed + equals + value if dashed in self._option_string_actions else word

    def action_of(self, word: str) -> argparse.Action | None:
        """Of a flag in either spelling, with or without ``=value``."""
        return self._option_string_actions.get(word.partition("=")[0].replace("_", "-"))

    def offered_flags(self) -> list[str]:
        """Those that the help shows. Other tools' flags, which are ignored or refused, are not among them."""
        return [flag for action in self._actions if action.help != argparse.SUPPRESS for flag in action.option_strings]

    def advice(self, flag: str) -> str:
        """For a flag that the command lacks: a sentence with a space before it, or nothing."""
        return did_you_mean(flag, self.offered_flags())

    def _last_flag(self, words: Sequence[str]) -> str:
        return next((it.partition("=")[0] for it in reversed(words) if self.action_of(it)), "")

    def _refuse_keys_with_a_dash(self, words: Sequence[str]) -> None:
        """argparse would read the key -hunter2 as -h, and show the rest."""
        for index, word in enumerate(words):
            is_loose = re.match(r"-[^-]{4}", word) and not self.action_of(word)
            if is_loose and _SECRET.search(last := self._last_flag(words[:index])):
                self.error(f"a word after {last} begins with a dash, and is no flag. Give a value as {last}=VALUE")

    def _unknown(self, unknown: Sequence[str], words: Sequence[str]) -> str:
        word = next((it for it in unknown if it.startswith("-")), unknown[0])
        flag = word.partition("=")[0]
        for secret in filter(_SECRET.search, self.offered_flags()):
            if flag.startswith(secret) and not re.fullmatch(r"s?(-[a-z]{1,8})*", flag.removeprefix(secret)):
                return f"{secret} needs a space or = before its value"
        if _FLAG.fullmatch(flag):
            return f"{flag!r} is not an argument of this command.{self.advice(flag)}"
        last = self._last_flag(words[: max((index for index, it in enumerate(words) if it == word), default=0)])
        place = f" after {last}" if last else ""
        return f"there is one value too many{place}. Put its flag before it, or quotes around a value with spaces"

    def _get_value(self, action: argparse.Action, arg_string: str) -> Any:
        try:
            return super()._get_value(action, arg_string)
        except argparse.ArgumentError as error:
            if any(map(_SECRET.search, action.option_strings)):
                error.message = error.message.replace(repr(arg_string), "the value that was given")
            raise

    def error(self, message: str) -> NoReturn:
        message = _without_keys(message)
        end = "" if message.endswith((".", "?")) else "."
        self.exit(2, f"abreast: error: {message}{end} See `{self.prog} --help`.\n")


def _without_keys(message: str) -> str:
    """Each quoted value that looks like a key, or holds one, is masked."""
    quoted = r"""(?<!\w)('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    return re.sub(quoted, lambda value: "'***'" if _KEY_LIKE.search(value[0]) else value[0], message)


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
