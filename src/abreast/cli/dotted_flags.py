"""vLLM's way to set one key of a JSON flag: ``--speculative-config.method ngram``."""

import argparse
import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from abreast.cli.metavars import JSON
from abreast.core.errors import ConfigError
from abreast.options.command import Parser
from abreast.options.kinds import MAPPING

_DOTTED = re.compile(r"(--?[a-zA-Z][\w-]*)((?:\.[^\s.=+]+)+)(\+?)(?:=(.*))?", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def takes_json(action: argparse.Action) -> bool:
    """Other tools' flags have no metavar, and take any value."""
    return action.nargs != 0 and (action.metavar in (JSON, "K=V") or action.help == argparse.SUPPRESS)


def set_key(mapping: dict[str, Any], keys: Sequence[str], value: Any) -> None:
    """A list is added to one that is there."""
    for key in keys[:-1]:
        if not isinstance(mapping.get(key), dict):
            mapping[key] = {}
        mapping = mapping[key]
    earlier = mapping.get(keys[-1])
    mapping[keys[-1]] = earlier + value if isinstance(earlier, list) and isinstance(value, list) else value


def join_dotted_flags(parser: Parser, words: Sequence[str]) -> list[str]:
    """Each dotted flag becomes the whole flag, with all keys so far. ``.key+ a,b`` adds to a list."""
    joined: list[str] = []
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            return [*joined, word, *remaining]
        found = _DOTTED.fullmatch(word)
        if not (found and (action := parser.action_of(found[1])) and takes_json(action)):
            joined.append(word)
            continue
        flag, path, adds, text = found.groups()
        if text is None and ((text := next(remaining, None)) is None or parser.action_of(text.partition(".")[0])):
            raise ConfigError(f"{flag}{path} needs a value")
        mapping = _so_far(parser, action, joined)
        set_key(mapping, path[1:].split("."), text.split(",") if adds else _value(text))
        joined.append(f"{action.option_strings[0]}={json.dumps(mapping)}")
    return joined


def _so_far(parser: Parser, action: argparse.Action, words: list[str]) -> dict[str, Any]:
    """The JSON object that this flag was last given."""
    for word, following in reversed(list(itertools.pairwise([*words, ""]))):
        if parser.action_of(word) is action:
            with contextlib.suppress(ValueError, TypeError):
                mapping = MAPPING.convert(MAPPING.from_text(word.partition("=")[2] or following))
                return dict(json.loads(json.dumps(mapping)))  # a Python literal may hold what JSON cannot
            break
    return {}


def _value(text: str) -> Any:
    try:
        return json.loads(_PYTHON_WORDS.get(text, text))
    except (ValueError, RecursionError):
        return text
