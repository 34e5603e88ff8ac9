"""Hidden flags for other tools' options, and vLLM's further spellings of our own."""

import argparse
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from abreast.options.foreign import Foreign

_HIDDEN: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
_SHORT_FLAGS = {"-n": "--nnodes", "-r": "--node-rank"}
"""Only where a command has no other use for them."""
_OPPOSITES = {"--enable": "--disable", "--disable": "--enable"}


class _Switch(argparse.Action):
    """The spellings in ``on`` give True, and the others False."""

    def __init__(self, option_strings: Sequence[str], dest: str, on: Collection[str], **options: Any) -> None:
        super().__init__(option_strings, dest, nargs=0, **options)
        self._on = on

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, option_string in self._on)


class _Values(argparse.Action):
    """A lone value is not put into a list, since it may be a list in JSON."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


def add_foreign_flags(parser: argparse.ArgumentParser, table: Mapping[str, Foreign], prefix: str = "foreign.") -> None:
    """A flag that the command already has keeps its meaning."""
    taken, group = parser._option_string_actions, parser.add_argument_group()
    for name, foreign in table.items():
        spellings = ["--" + name.replace("_", "-"), *foreign.flags]
        if spellings[0] in taken:
            continue
        how: dict[str, Any] = {"type": _literal} | ({"nargs": "+", "action": _Values} if foreign.many else {})
        if foreign.switch:
            how, spellings = {"action": _Switch, "on": spellings}, [*spellings, _negated(spellings[0])]
        group.add_argument(*spellings, dest=prefix + name, **how, **_HIDDEN)
    for short, flag in _SHORT_FLAGS.items():
        if flag in taken:
            taken.setdefault(short, taken[flag])
    for flag, action in list(taken.items()):  # in vLLM, --disable-x is --no-enable-x, and the other way round
        verb = "--" + flag[2:].partition("-")[0]
        if verb in _OPPOSITES and _negated(flag) in action.option_strings:
            opposite = flag.replace(verb, _OPPOSITES[verb], 1)
            if opposite not in taken:
                off = _negated(opposite)
                group.add_argument(opposite, off, dest=action.dest, action=_Switch, on=[off], **_HIDDEN)


def _negated(flag: str) -> str:
    return "--no-" + flag.removeprefix("--")


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None if text == "None" else text
