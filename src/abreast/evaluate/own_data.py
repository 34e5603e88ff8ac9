"""A user's own questions. The columns tell their kind, and the prompts are those of OpenCompass's custom datasets."""

import json
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from abreast.core.errors import ConfigError, brief
from abreast.core.notices import notice
from abreast.evaluate.definition import Definition
from abreast.evaluate.items import Before
from abreast.evaluate.readers import spread_choices
from abreast.evaluate.sources import local_source
from abreast.evaluate.tables import Row, read_rows
from abreast.text import conversations

_WANTED = ("question", "answer")
_LISTS = ("choices", "options")
_READ = {*_WANTED, *ascii_uppercase, *_LISTS, *conversations.KEYS, "turns", "id", "index", ""}


def read_own(path: Path, method: str, scorer: str | None, has_judge: bool) -> tuple[Definition, list[Row]]:
    source = local_source(path)
    rows = read_rows(source, _WANTED, tidy=True)
    for row in rows:
        if not row.cells.get("question"):
            _from_conversation(row)
    columns = {name for row in rows for name in row.cells}
    if unused := sorted(columns - _READ - ({"reference"} if has_judge else set())):
        notice(f"the prompts of {path} leave out {brief(unused, 120)}. To use a column, write a .toml definition.")
    answered = any(row.cells.get("answer") for row in rows)
    settings: dict[str, Any] = {
        "scoring": scorer or ("contains" if not has_judge else "judge" if answered else "rating")
    }
    listed = any(isinstance(row.cells.get(name), list) for row in rows for name in _LISTS)
    if listed or len(columns & set(ascii_uppercase)) > 1:
        scoring = "whole_loss" if method == "ppl" else "letter"
        settings = {"scoring": scoring, "human": "Question: {question}\n{options}", "bot": "Answer: {answer}"}
    elif columns - {*_WANTED, *conversations.KEYS, "id", ""} and all(
        row.cells.get("answer") in [*"ABCDE"] for row in rows
    ):
        raise ConfigError(
            f"{rows[0].where}: the answers are letters, but no columns A, B, ... hold options. Name them so."
        )
    elif method == "ppl":
        raise ConfigError(f"{source.name} has no options A, B, ... whose loss could be compared. Use the method gen.")
    elif not answered and not has_judge and columns <= _READ:
        raise ConfigError(
            f"{rows[0].where}: there is no column 'answer', or it is empty. Add the answers, or name a --judge to rate "
            "the replies."
        )
    for row in rows:
        spread_choices(row.cells, guarded=True)
    return Definition(path.stem, files=[path.name], stop=["\nQuestion:"], **settings), rows


def _from_conversation(row: Row) -> None:
    """The question is the user's last turn, and the answer is the assistant's turn after it."""
    cells = row.cells
    if isinstance(cells.get("turns"), list) and cells["turns"]:
        cells["question"] = cells["turns"][0]
    elif key := next((key for key in conversations.KEYS if isinstance(cells.get(key), list)), None):
        turns = conversations.turns_of({key: [_parsed(it) for it in cells[key]]})
        last = max((place for place, turn in enumerate(turns) if turn.role == "user"), default=None)
        if last is None:
            raise ConfigError(f"{row.where}: no turn has the role user or human. Give each turn its role and its text.")
        cells["question"] = turns[last].text
        cells["answer"] = cells.get("answer") or next((it.text for it in turns[last:] if it.role == "assistant"), "")
        system = "\n\n".join(turn.text for turn in turns if turn.role == "system")
        cells["conversation"] = Before(system, tuple(conversations.exchanges(turns[:last])))


def _parsed(message: str) -> Any:
    try:
        return json.loads(message)
    except (ValueError, RecursionError):
        return None
