"""Brings the forms in which a benchmark is published to one set of columns."""

import re
from collections.abc import Collection, Iterator
from string import ascii_uppercase
from typing import Any

from abreast.core.errors import ConfigError
from abreast.evaluate.definition import Definition
from abreast.evaluate.tables import Row, Source, column_name, read_rows

_HELLASWAG_LINES = 6


def read(source: Source, definition: Definition, wanted: Collection[str], tidy: bool) -> list[Row]:
    is_table = source.data.startswith(b"PAR1") or source.name.endswith(".jsonl")
    if definition.reader == "lines" and not is_table:
        lines = re.findall(r".*\n|.+", source.text())
        return [Row(source.name, {"text": line if line.strip() else ""}) for line in lines]
    if definition.reader == "hellaswag" and not is_table:
        rows = list(_hellaswag_lines(source))
    else:
        rows = read_rows(source, [*wanted, *(definition.rename or ())], definition.columns, tidy)
    for row in rows:
        for old, new in (definition.rename or {}).items():
            if column_name(old) in row.cells:
                row.cells[column_name(new)] = row.cells.pop(column_name(old))
        if definition.reader == "hellaswag":
            _hellaswag(row.cells)
        _spread_choices(row.cells, guarded=tidy)
    return rows[: definition.first_rows]


def _spread_choices(cells: dict[str, Any], guarded: bool) -> None:
    """A list of options becomes lettered columns, and a number as the answer counts from 0.

    If ``guarded``, a number that is also an option's text is ambiguous, and is left as it is to be refused later.
    """
    if isinstance(choices := cells.get("choices", cells.get("options")), list) and "A" not in cells:
        cells.update(zip(ascii_uppercase, choices, strict=False))
        letters = {str(number): letter for number, letter in enumerate(ascii_uppercase[: len(choices)])}
        if (answer := str(cells.get("answer"))) in letters and not (guarded and answer in choices):
            cells["answer"] = letters[answer]


def _hellaswag_lines(source: Source) -> Iterator[Row]:
    """llama.cpp's form: the query, the answer's number and four endings."""
    lines = source.text().rstrip("\n").split("\n")
    if len(lines) % _HELLASWAG_LINES:
        raise ConfigError(f"{source.name} has {len(lines)} lines, and an item takes six. Fetch it again.")
    for start in range(0, len(lines), _HELLASWAG_LINES):
        query, gold, *choices = lines[start : start + _HELLASWAG_LINES]
        yield Row(f"{source.name}, line {start + 1}", {"query": query, "gold": gold, "choices": choices})


def _hellaswag(cells: dict[str, Any]) -> None:
    """``query`` has the activity's label, and ``context`` has not."""
    if {"activity_label", "ctx_a", "ctx_b", "endings", "label"} <= cells.keys():
        cells["query"] = _untagged(f"{cells['activity_label']}: {cells['ctx_a']} {cells['ctx_b'].capitalize()}")
        cells["choices"], cells["gold"] = [_untagged(ending) for ending in cells["endings"]], cells["label"]
    if isinstance(cells.get("query"), str):
        cells["context"], cells["answer"] = cells["query"].split(": ", 2)[-1], cells.get("gold", "")


def _untagged(text: str) -> str:
    """Without WikiHow's bracketed tags, by the rule of lm-evaluation-harness."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")
