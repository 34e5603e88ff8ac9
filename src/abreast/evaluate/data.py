"""From a dataset's name to its subjects and their items."""

import dataclasses
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from abreast.core.errors import ConfigError, brief
from abreast.core.notices import notice
from abreast.evaluate import needle, readers
from abreast.evaluate.definition import (
    BUILT_IN,
    BY_JUDGE,
    BY_REPLY,
    OPEN_ANSWER,
    Definition,
    find_built_in,
    read_definition,
    unknown,
)
from abreast.evaluate.extras import need
from abreast.evaluate.items import Item, columns, items_of
from abreast.evaluate.own_data import read_own
from abreast.evaluate.sources import Folders, Hub, local_source
from abreast.evaluate.tables import Row, column_name

_PACKAGES = {"rouge": ("rouge_score.rouge_scorer",), "math": ("math_verify",), "instructions": ("nltk", "langdetect")}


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
    limit: int | None = None
    """A limit of its own, beside the command's."""


class DataLocations(NamedTuple):
    data_dir: Path | None
    token: str | bool | None = None
    download_dir: str | None = None


class Choices(NamedTuple):
    """What the command line says. It wins over a definition."""

    method: str = "gen"
    scorer: str | None = None
    pattern: str | None = None
    shots: int | None = None
    system: str | None = None
    samples: int | None = None
    has_judge: bool = False
    runs_code: bool = False


def open_dataset(asked: str, locations: DataLocations, choices: Choices | None = None) -> Dataset:
    choices = choices or Choices()
    path = find_built_in(asked) or Path(asked).expanduser()
    if not path.exists() and locations.data_dir and (locations.data_dir / asked).is_file():
        path = locations.data_dir / asked
    if not path.is_file():
        raise unknown(asked)
    if path.suffix.lower() != ".toml":
        return _own(asked, path, choices)
    definition = _with_shots(_adjusted(asked, read_definition(path), choices, path.parent != BUILT_IN), choices.shots)
    roots = [root for root in (locations.data_dir, None if path.parent == BUILT_IN else path.parent) if root]
    store: Folders | Hub = Folders(definition, roots)
    names = list(definition.subjects or [""])
    if definition.hub and not locations.data_dir and not any(store.find(name, False) for name in names):
        store = Hub(definition, locations.token, locations.download_dir)
    files = _Files(definition, store)
    subjects = [subject for name in names if (subject := files.subject(name))]
    if not subjects:
        raise store.missing(names[0], False)
    if len(subjects) < len(names):
        notice(f"only {len(subjects)} of the {len(names)} subjects of {asked} are there, so its scores are partial.")
    return Dataset(asked, definition, subjects)


def open_text(asked: str) -> Dataset:
    """A user's plain text, for its perplexity."""
    path = Path(asked).expanduser()
    definition = Definition(path.stem, "perplexity", files=[path.name], reader="text")
    rows = readers.read(local_source(path), definition, ())
    return Dataset(asked, definition, [Subject("", [], items_of(rows, definition))])


def _own(asked: str, path: Path, choices: Choices) -> Dataset:
    definition, rows = read_own(path, choices.method, choices.scorer, choices.has_judge)
    definition = _adjusted(asked, definition, choices, True)
    items, shots = items_of(rows, definition), choices.shots or 0
    if shots >= len(items):
        raise ConfigError(f"{asked} has {len(items)} rows, so {shots} shots would leave none to score. Use fewer.")
    if shots:
        notice(f"the first {shots} rows of {asked} are its shots, and are not scored.")
    return Dataset(asked, definition, [Subject("", items_of(rows[:shots], definition, shots=True), items[shots:])])


def _adjusted(asked: str, definition: Definition, choices: Choices, is_own: bool) -> Definition:
    """Also checks that its scorer can run."""
    swaps = is_own and definition.scoring in OPEN_ANSWER
    definition = dataclasses.replace(
        definition,
        scoring=(swaps and choices.scorer) or definition.scoring,
        pattern=(swaps and choices.pattern) or definition.pattern,
        system=definition.system if choices.system is None else choices.system,
        samples=(choices.samples or definition.samples) if definition.scoring in BY_REPLY else 1,
    )
    if choices.scorer and not swaps:
        notice(f"--scorer is for your own open answers. {asked} keeps its scorer, {definition.scoring}.")
    if definition.scoring in BY_JUDGE and not choices.has_judge:
        raise ConfigError(f"{asked} is scored by a judge model. Name one, as in --judge MODEL or --judge URL.")
    if definition.scoring == "code" and sys.platform == "win32":
        raise ConfigError(f"{asked} runs code under limits that Windows does not have. Use WSL.")
    if definition.scoring == "code" and not choices.runs_code:
        raise ConfigError(
            f"Scoring {asked} runs code that the model writes, with your rights and your network. Run it in a "
            "container or on a spare machine, and add --allow-code-execution."
        )
    for module in _PACKAGES.get(definition.scoring, ()):
        need(module, f"Scoring {asked}")
    return definition


def _with_shots(definition: Definition, shots: int | None) -> Definition:
    """The written examples if there are enough, and otherwise rows of the shot files."""
    if shots is None or definition.scoring == "perplexity":
        return definition
    if shots <= len(definition.examples):
        return dataclasses.replace(definition, examples=definition.examples[:shots], shots=0)
    if not (definition.shot_files or definition.hub_shot_files):
        raise ConfigError(
            f"{definition.name} has {len(definition.examples) or 'no'} examples to use as shots, and --num-fewshot is "
            f"{shots}. Run it in a command of its own."
        )
    return dataclasses.replace(definition, examples=[], shots=shots)


class _Files:
    """Reads a file that holds all the subjects only once."""

    def __init__(self, definition: Definition, store: Folders | Hub) -> None:
        self._definition, self._store = definition, store
        self._whole: dict[bool, tuple[str, list[Row]]] = {}

    def subject(self, name: str) -> Subject | None:
        own = self._definition
        title = own.subjects[name][0] if own.subjects else ""
        if own.reader == "needle":
            return Subject(name, [], items_of(needle.rows(int(title)), own, title))
        if (found := self._rows(name, False)) is None or (own.subject_column and not found[1]):
            return None
        shots = []
        if own.shots:
            if (given := self._rows(name, True)) is None:
                raise self._store.missing(name, True)
            if len(shots := items_of(given[1][: own.shots], own, title, shots=True)) < own.shots:
                raise ConfigError(
                    f"{given[0]} has {len(shots)} rows for {own.shots} shots. Add the rest, or use fewer."
                )
        if not (items := items_of(found[1], own, title)):
            raise ConfigError(f"{found[0]} holds no whole row. Check that it is the right file.")
        return Subject(name, shots, items)

    def _rows(self, name: str, shots: bool) -> tuple[str, list[Row]] | None:
        """The file's name, and the subject's rows."""
        own = self._definition
        column = column_name(own.subject_column or "")
        if shots not in self._whole:
            if (source := self._store.find(name, shots)) is None:
                return None
            rows = readers.read(source, own, columns(own, shots))
            if not column:
                return source.name, rows
            for row in rows:
                if str(value := row.cells.get(column)) not in (own.subjects or ()):
                    raise ConfigError(
                        f"{row.where}: its {column} is {brief(value)}, which is no subject of {own.name}."
                    )
            self._whole[shots] = source.name, rows
        where, rows = self._whole[shots]
        return where, [row for row in rows if row.cells[column] == name]
