"""The scores as a table for a terminal, CSV, Markdown and JSON."""

import csv
import io
import json
import re
from collections.abc import Sequence

from wcwidth import wcswidth

from abreast.evaluate.summary import Score

HEADINGS = ("dataset", "metric", "score", "stderr", "items", "unparsed", "truncated", "failed", "partial")
_NUMBERS = range(2, 8)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def visible(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if value < 1e9 else f"{value:.2e}"


def cells(score: Score) -> list[str]:
    figures = figure(score.value), figure(score.error)
    counts = score.items, score.unparsed, score.truncated, score.failed
    return [visible(score.label), score.metric, *figures, *map(str, counts), score.partial]


def by_model(scores: Sequence[Score]) -> dict[str, list[Score]]:
    models: dict[str, list[Score]] = {}
    for score in scores:
        models.setdefault(score.model, []).append(score)
    return models


def comparison(scores: Sequence[Score]) -> list[list[str]]:
    """The overall scores, with a column for each model. The first row is the heading."""
    rows: dict[tuple[str, str], list[str]] = {}
    for score in scores:
        if score.level == "overall":
            row = rows.setdefault((score.label, score.metric), [visible(score.label), score.metric])
            row.append(f"{figure(score.value)} (partial)" if score.partial else figure(score.value))
    return [["dataset", "metric", *map(visible, by_model(scores))], *rows.values()]


def _tables(scores: Sequence[Score]) -> list[tuple[str, list[list[str]], range]]:
    models = by_model(scores)
    tables = [(visible(model), [list(HEADINGS), *map(cells, own)], _NUMBERS) for model, own in models.items()]
    return [*tables, ("All models", comparison(scores), range(2, 2 + len(models)))] if len(models) > 1 else tables


def as_text(scores: Sequence[Score]) -> str:
    lines = []
    for title, rows, numbers in _tables(scores):
        widths = [max(map(wcswidth, column)) for column in zip(*rows, strict=True)]
        lines += ["", title]
        for row in rows:
            pads = [" " * (width - wcswidth(cell)) for cell, width in zip(row, widths, strict=True)]
            padded = (pads[at] + cell if at in numbers else cell + pads[at] for at, cell in enumerate(row))
            lines.append("  ".join(padded).rstrip())
    return "\n".join(lines[1:]) + "\n"


def as_markdown(scores: Sequence[Score]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    lines = []
    for title, (heading, *rows), numbers in _tables(scores):
        rule = ["---:" if at in numbers else "---" for at in range(len(heading))]
        lines += ["", f"## {plain(title)}", ""]
        lines += ["| " + " | ".join(map(plain, row)) + " |" for row in (heading, rule, *rows)]
    return "\n".join(lines[1:]) + "\n"


def as_csv(scores: Sequence[Score]) -> str:
    """With a byte-order mark, which Excel needs to read Chinese. No name can start a formula."""

    def no_formula(text: str) -> str:
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    table = csv.writer(out := io.StringIO())
    table.writerow(["model", "level", *HEADINGS])
    for score in scores:
        label, *rest = cells(score)
        values = ["" if cell == "-" else cell for cell in rest]
        table.writerow([no_formula(visible(score.model)), score.level, no_formula(label), *values])
    return "\ufeff" + out.getvalue()


def as_json(scores: Sequence[Score]) -> str:
    """Overall scores come first."""
    rows = [
        {"model": it.model, "dataset": it.label, "metric": it.metric, "value": it.value, "items": it.items}
        for it in sorted(scores, key=lambda score: bool(score.part))
    ]
    return json.dumps(rows, indent=2, ensure_ascii=False) + "\n"
