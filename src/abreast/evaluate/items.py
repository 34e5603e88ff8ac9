"""From rows to items. Every row is checked here, before any model loads."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Mapping
from itertools import takewhile
from string import ascii_uppercase
from typing import NamedTuple

from abreast.core.errors import ConfigError, brief, did_you_mean
from abreast.evaluate.definition import BY_JUDGE, BY_LIKELIHOOD, PLACEHOLDER, Definition
from abreast.evaluate.scorers import instructions, numbers
from abreast.evaluate.tables import Row, column_name

_COMPUTED = ("title", "option", "options")
"""Placeholders that are computed, and not read from a column."""
_MAX_SHOWN = 5


class Item(NamedTuple):
    fields: Mapping[str, str]
    options: Mapping[str, str]
    """By letter."""
    gold: str
    system: str = ""
    """Its own system prompt, which wins over the dataset's."""
    history: tuple[tuple[str, str], ...] = ()
    """The questions and answers that came before it in its conversation."""
    follow_ups: tuple[str, ...] = ()
    """The questions that are asked after the model has replied."""
    references: tuple[str, ...] = ()
    """For a judge, a good answer to each turn."""


class Before(NamedTuple):
    """What a row's conversation holds before its question."""

    system: str
    history: tuple[tuple[str, str], ...]


def columns(definition: Definition, shots: bool = False) -> list[str]:
    """Those that every row must fill."""
    if definition.scoring == "perplexity":
        return ["text"]
    bot = definition.bot if shots or definition.scoring in BY_LIKELIHOOD else ""
    used = [column_name(name) for name in PLACEHOLDER.findall(definition.header + definition.human + bot)]
    answer = [] if definition.scoring == "rating" else ["answer"]
    code = ["prompt", "entry_point"] if definition.scoring == "code" else []
    return list(dict.fromkeys([*(name for name in used if name not in _COMPUTED), *answer, *code]))


class _EmptyField(ValueError):
    pass


def items_of(rows: list[Row], definition: Definition, title: str = "", shots: bool = False) -> list[Item]:
    wanted, items, faults = columns(definition, shots), [], []
    present = list(dict.fromkeys(name for row in rows for name in row.cells if name))
    for name in wanted:
        if rows and name not in present:
            raise ConfigError(
                f"{rows[0].where}: there is no column {name!r}, only {brief(present, 120)}."
                f"{did_you_mean(name, present).replace('Did you mean', 'Is it')} Add it, or rename the one that it is."
            )
    for row in rows:
        try:
            items.append(_in_conversation(_item(row, definition, wanted, title), row, definition))
        except ValueError as error:
            if not (definition.skip_incomplete and isinstance(error, _EmptyField)):
                faults.append(f"{row.where}: {error}.")
    if faults:
        rest = f" {len(faults) - _MAX_SHOWN} more rows are wrong." if len(faults) > _MAX_SHOWN else ""
        raise ConfigError(f"{' '.join(faults[:_MAX_SHOWN])}{rest} Fix {'them' if faults[1:] else 'it'}, and run again.")
    return items


def _in_conversation(item: Item, row: Row, definition: Definition) -> Item:
    if isinstance(before := row.cells.get("conversation"), Before):
        item = item._replace(system=before.system, history=before.history)
    if definition.scoring not in BY_JUDGE:
        return item
    turns, given = row.cells.get("turns"), row.cells.get("reference")
    follow_ups = tuple(turns[1:]) if isinstance(turns, list) and definition.scoring == "rating" else ()
    references = tuple(given) if isinstance(given, list) else (item.gold or given or "",)
    return item._replace(follow_ups=follow_ups, references=references)


def _open_gold(gold: str, definition: Definition) -> str:
    scoring = definition.scoring
    number = numbers.of_gold(gold) if scoring in ("number", "numeric") else ""
    if number is None:
        raise ValueError(f"the answer {brief(gold)} holds no number")
    if scoring == "regex" and not definition.pattern:
        try:
            re.compile(gold)
        except re.error as error:
            raise ValueError(f"the answer {brief(gold)} is no regular expression ({error})") from None
    if scoring == "instructions":
        instructions.validate(_instructions_in(gold))
    return number if scoring == "number" else gold


def _instructions_in(gold: str) -> list[instructions.Instruction]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        listed = [(name, arguments) for name, arguments in json.loads(gold)]
        if listed and all(isinstance(name, str) for name, _ in listed):
            return listed
    raise ValueError(f"the answer {brief(gold)} is no list of [instruction, kwargs] pairs")


def _item(row: Row, definition: Definition, wanted: list[str], title: str) -> Item:
    fields = {"title": title} | {name: cell for name, cell in row.cells.items() if isinstance(cell, str)}
    for name in wanted:
        if isinstance(row.cells.get(name), list):
            raise ValueError(f"{name} is a list, and must be one text")
        if name not in fields or not (fields[name].strip() or name in ascii_uppercase or name == "text"):
            raise _EmptyField(f"{name} is empty")
    gold = fields.get("answer", "")
    if not definition.has_options:
        return Item(fields, {}, _open_gold(gold, definition))
    filled = [letter for letter in ascii_uppercase if letter in wanted or fields.get(letter)]
    letters = list(takewhile(filled.__contains__, ascii_uppercase))
    if len(letters) < 2 or any(it in takewhile(fields.__contains__, ascii_uppercase) for it in filled[len(letters) :]):
        raise _EmptyField(f"option {ascii_uppercase[len(letters)]} is empty")
    options = {letter: fields[letter] for letter in letters}
    fields["options"] = "\n".join(f"{letter}. {text}" for letter, text in options.items())
    return Item(fields, options, _gold_letter(gold, options))


def _gold_letter(answer: str, options: Mapping[str, str]) -> str:
    letter = re.sub(r"^\(|[.)。]$", "", unicodedata.normalize("NFKC", answer).strip()).upper()
    if letter in options:
        return letter
    named = [letter for letter, text in options.items() if text.strip() == answer.strip()]
    if len(named) == 1 and answer.strip() not in map(str, range(len(options) + 1)):
        return named[0]  # 2 could be an option's text or its place
    raise ValueError(f"the answer {brief(answer)} is not one of the letters {', '.join(options)}")
