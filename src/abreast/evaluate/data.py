"""From a dataset's name to its items. Every row is checked here, before any model loads."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple

from abreast.core.errors import ConfigError, brief, did_you_mean
from abreast.core.notices import notice
from abreast.evaluate import answers, readers
from abreast.evaluate.definition import BUILT_IN, PLACEHOLDER, Definition, find_built_in, read_definition, unknown
from abreast.evaluate.extras import need
from abreast.evaluate.sources import Folders, Hub, local_source
from abreast.evaluate.tables import Row, column_name, read_rows

_COMPUTED = ("title", "option", "options")
"""Placeholders that are computed, and not read from a column."""
_LISTS = ("choices", "options")
_MAX_SHOWN = 5


class Item(NamedTuple):
    fields: Mapping[str, str]
    options: Mapping[str, str]
    """By letter."""
    gold: str


class Subject(NamedTuple):
    name: str
    """Empty where a dataset has no subjects."""
    shots: list[Item]
    items: list[Item]


@dataclass(frozen=True)
class Dataset:
    asked: str
    """The name that the user gave for it."""
    definition: Definition
    subjects: list[Subject]
    """Those that were found."""


class DataLocations(NamedTuple):
    data_dir: Path | None
    token: str | bool | None = None
    download_dir: str | None = None


def open_dataset(asked: str, locations: DataLocations, custom_method: str = "gen") -> Dataset:
    path = find_built_in(asked) or Path(asked).expanduser()
    if not path.exists() and locations.data_dir and (locations.data_dir / asked).is_file():
        path = locations.data_dir / asked
    if not path.is_file():
        raise unknown(asked)
    if path.suffix.lower() != ".toml":
        return _custom(asked, path, custom_method)
    definition = read_definition(path)
    if definition.scoring == "rouge":
        need("rouge_score.rouge_scorer", f"Scoring {asked}")
    roots = [root for root in (locations.data_dir, None if path.parent == BUILT_IN else path.parent) if root]
    store: Folders | Hub = Folders(definition, roots)
    names = list(definition.subjects or [""])
    if definition.hub and not locations.data_dir and not any(store.find(name, False) for name in names):
        store = Hub(definition, locations.token, locations.download_dir)
    subjects = [subject for name in names if (subject := _subject(definition, store, name))]
    if not subjects:
        raise store.missing(names[0], False)
    if len(subjects) < len(names):
        notice(f"only {len(subjects)} of the {len(names)} subjects of {asked} are there, so its scores are partial.")
    return Dataset(asked, definition, subjects)


def _subject(definition: Definition, store: Folders | Hub, name: str) -> Subject | None:
    if (source := store.find(name, False)) is None:
        return None
    title, wanted = definition.subjects[name][0] if definition.subjects else "", _columns(definition)
    shots = []
    if definition.shots:
        if (shot_source := store.find(name, True)) is None:
            raise store.missing(name, True)
        rows = readers.read(shot_source, definition, wanted, tidy=False)[: definition.shots]
        if len(shots := _items(rows, definition, title)) < definition.shots:
            raise ConfigError(f"{shot_source.name} has {len(shots)} rows for {definition.shots} shots. Add the rest.")
    if not (items := _items(readers.read(source, definition, wanted, tidy=False), definition, title)):
        raise ConfigError(f"{source.name} holds no whole row. Check that it is the right file.")
    return Subject(name, shots, items)


def _custom(asked: str, path: Path, method: str) -> Dataset:
    """The prompts are those of OpenCompass's custom datasets."""
    source, wanted = local_source(path), ("question", "answer")
    rows = read_rows(source, wanted, tidy=True)
    columns = {name for row in rows for name in row.cells}
    if unused := sorted(columns - {*wanted, *ascii_uppercase, *_LISTS, "id", "index", ""}):
        notice(f"the prompts of {asked} leave out {brief(unused, 120)}. To use a column, write a .toml definition.")
    settings: dict[str, str] = {"scoring": "exact"}
    listed = any(isinstance(row.cells.get(name), list) for row in rows for name in _LISTS)
    if listed or len(columns & set(ascii_uppercase)) > 1:
        scoring = "whole_loss" if method == "ppl" else "letter"
        settings = {"scoring": scoring, "human": "Question: {question}\n{options}", "bot": "Answer: {answer}"}
    elif columns - {*wanted, "id", ""} and all(row.cells.get("answer") in [*"ABCDE"] for row in rows):
        raise ConfigError(
            f"{rows[0].where}: the answers are letters, but no columns A, B, ... hold options. Name them so."
        )
    elif method == "ppl":
        raise ConfigError(f"{source.name} has no options A, B, ... whose loss could be compared. Use the method gen.")
    definition = Definition(path.stem, files=[path.name], stop=["\nQuestion:"], **settings)  # type: ignore[arg-type]
    items = _items(readers.read(source, definition, wanted, tidy=True), definition, "")
    return Dataset(asked, definition, [Subject("", [], items)])


def _columns(definition: Definition) -> list[str]:
    if definition.scoring == "perplexity":
        return ["text"]
    used = PLACEHOLDER.findall(definition.header + definition.human + definition.bot)
    return list(dict.fromkeys([*(column_name(name) for name in used if name not in _COMPUTED), "answer"]))


class _EmptyField(ValueError):
    pass


def _items(rows: list[Row], definition: Definition, title: str) -> list[Item]:
    wanted, items, faults = _columns(definition), [], []
    present = list(dict.fromkeys(name for row in rows for name in row.cells if name))
    for name in wanted:
        if rows and name not in present:
            raise ConfigError(
                f"{rows[0].where}: there is no column {name!r}, only {brief(present, 120)}."
                f"{did_you_mean(name, present).replace('Did you mean', 'Is it')} Add it, or rename the one that it is."
            )
    for row in rows:
        try:
            items.append(_item(row, definition, wanted, title))
        except ValueError as error:
            if not (definition.skip_incomplete and isinstance(error, _EmptyField)):
                faults.append(f"{row.where}: {error}.")
    if faults:
        rest = f" {len(faults) - _MAX_SHOWN} more rows are wrong." if len(faults) > _MAX_SHOWN else ""
        raise ConfigError(f"{' '.join(faults[:_MAX_SHOWN])}{rest} Fix {'them' if faults[1:] else 'it'}, and run again.")
    return items


def _item(row: Row, definition: Definition, wanted: list[str], title: str) -> Item:
    fields = {"title": title} | {name: cell for name, cell in row.cells.items() if isinstance(cell, str)}
    for name in wanted:
        if isinstance(row.cells.get(name), list):
            raise ValueError(f"{name} is a list, and must be one text")
        if name not in fields or not (fields[name].strip() or name in ascii_uppercase or name == "text"):
            raise _EmptyField(f"{name} is empty")
    gold = fields.get("answer", "")
    if not definition.has_options:
        if definition.scoring == "number" and (gold := answers.last_number(gold.rpartition("####")[2]) or "") == "":
            raise ValueError(f"the answer {brief(fields['answer'])} holds no number")
        return Item(fields, {}, gold)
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
