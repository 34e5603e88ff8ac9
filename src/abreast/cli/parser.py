"""An argument parser that takes vLLM's spellings and suggests the nearest flag."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from abreast.core.errors import did_you_mean
from abreast.core.kinds import Kind


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """``--max_model_len`` is ``--max-model-len``. A command refuses leftovers itself, as it knows its flags."""
        words = []
        for word in args or ():
            flag, equals, value = word.partition("=")
            dashed = flag.replace("_", "-")
            words.append(dashed + equals + value if dashed in self._option_string_actions else word)
        parsed, unknown = super().parse_known_args(words, namespace)
        if unknown:
            flag = unknown[0].partition("=")[0]
            hint = did_you_mean(flag, self._option_string_actions) if flag.startswith("-") else ""
            self.error(f"{unknown[0]!r} is not an argument of this command.{hint}")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        end = "" if message.endswith((".", "?")) else "."
        self.exit(2, f"abreast: error: {message}{end} See `{self.prog} --help`.\n")


def typed(kind: Kind, checked: bool = True) -> Callable[[str], Any]:
    """An argparse ``type``."""

    def parse(text: str) -> Any:
        try:
            value = kind.from_text(text)
            return kind.convert(value) if checked else value
        except (ValueError, TypeError, OverflowError):
            raise argparse.ArgumentTypeError(f"must be {kind.expects}, not {text!r}") from None

    return parse
