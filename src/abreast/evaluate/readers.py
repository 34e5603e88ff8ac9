"""Brings the forms in which a benchmark is published to one set of columns."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from string import ascii_uppercase
from typing import Any

from abreast.core.errors import ConfigError, one_line
from abreast.evaluate.definition import Definition
from abreast.evaluate.tables import Row, Source, column_name, read_rows

_HELLASWAG_LINES = 6


def read(source: Source, definition: Definition, wanted: Collection[str]) -> list[Row]:
    is_table = source.data.startswith(b"PAR1") or source.name.endswith(".jsonl")
    if definition.reader == "text":
        return [Row(source.name, {"text": source.text()})]
    if definition.reader == "lines" and not is_table:
        lines = re.findall(r".*\n|.+", source.text())
        return [Row(source.name, {"text": line if line.strip() else ""}) for line in lines]
    if definition.reader == "hellaswag" and not is_table:
        rows = list(_hellaswag_lines(source))
    else:
        rows = read_rows(source, [*wanted, *(definition.rename or ())], definition.columns)
    for number, row in enumerate(rows):
        for old, new in (definition.rename or {}).items():
            if column_name(old) in row.cells:
                row.cells[column_name(new)] = row.cells.pop(column_name(old))
        try:
            if definition.reader in _READERS:
                _READERS[definition.reader](row.cells, number)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else one_line(error)
            raise ConfigError(
                f"{row.where}: this is no row of {definition.name} ({cause}). Check that it is the right file."
            ) from None
        spread_choices(row.cells, guarded=False)
    return rows[: definition.first_rows]


def spread_choices(cells: dict[str, Any], guarded: bool) -> None:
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


def _hellaswag(cells: dict[str, Any], _: int) -> None:
    """``query`` has the activity's label, and ``context`` has not."""
    if {"activity_label", "ctx_a", "ctx_b", "endings", "label"} <= cells.keys():
        cells["query"] = _untagged(f"{cells['activity_label']}: {cells['ctx_a']} {cells['ctx_b'].capitalize()}")
        cells["choices"], cells["gold"] = [_untagged(ending) for ending in cells["endings"]], cells["label"]
    if isinstance(cells.get("query"), str):
        cells["context"], cells["answer"] = cells["query"].split(": ", 2)[-1], cells.get("gold", "")


def _untagged(text: str) -> str:
    """Without WikiHow's bracketed tags, by the rule of lm-evaluation-harness."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _arc(cells: dict[str, Any], _: int) -> None:
    """The Hub's form, or AI2's own, in which the question holds the options. Some labels are digits."""
    if "choices" in cells:
        choices = json.loads(cells["choices"])
        texts, labels = choices["text"], choices["label"]
    else:
        question = json.loads(cells["question"])
        cells["question"] = question["stem"]
        texts, labels = ([choice[key] for choice in question["choices"]] for key in ("text", "label"))
    cells["choices"], cells["answer"] = texts, ascii_uppercase[labels.index(cells["answerkey"])]


def _gpqa(cells: dict[str, Any], number: int) -> None:
    """The files give the right answer first. Each row's options are rotated by one more place, as in OpenCompass."""
    options = [cells["correct answer"], *(cells[f"incorrect answer {place}"] for place in (1, 2, 3))]
    shift = (number + 1) % 4
    cells["choices"], cells["answer"] = options[shift:] + options[:shift], ascii_uppercase[-shift % 4]


def _mmlu_pro(cells: dict[str, Any], _: int) -> None:
    cells["options"] = [option.strip() for option in cells["options"]]
    cells["cot_content"] = cells.get("cot_content", "").removeprefix("A: Let's think step by step. ")


def _ifeval(cells: dict[str, Any], _: int) -> None:
    """The instructions become the answer."""
    arguments = [{key: it for key, it in json.loads(each).items() if it is not None} for each in cells["kwargs"]]
    listed = list(zip(cells["instruction_id_list"], arguments, strict=True))
    cells["answer"] = json.dumps(listed, ensure_ascii=False, sort_keys=True) if listed else ""


def _humaneval(cells: dict[str, Any], _: int) -> None:
    """The tests become the answer."""
    cells["answer"] = f"{cells['test']}\ncheck({cells['entry_point']})"


def _mt_bench(cells: dict[str, Any], _: int) -> None:
    """As in FastChat, the judge sees reference answers only for the subjects that have one right answer."""
    cells["turns"] = cells.get("turns") or cells.pop("prompt")
    cells["question"] = cells["turns"][0]
    if cells["category"] not in ("math", "reasoning", "coding"):
        cells.pop("reference", None)


_READERS: dict[str, Callable[[dict[str, Any], int], None]] = {
    "hellaswag": _hellaswag,
    "arc": _arc,
    "gpqa": _gpqa,
    "mmlu_pro": _mmlu_pro,
    "ifeval": _ifeval,
    "humaneval": _humaneval,
    "mt_bench": _mt_bench,
}
