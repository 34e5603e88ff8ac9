"""The scores as a table for a terminal, CSV, Markdown and JSON."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from wcwidth import wcswidth

from abreast.core.notices import escaped
from abreast.evaluate.comparison import Difference, Divergence
from abreast.evaluate.results import Results
from abreast.evaluate.summary import Score

HEADINGS = ("dataset", "metric", "score", "stderr", "items", "unparsed", "truncated", "failed", "partial", "scorer")
_NUMBERS = range(2, 8)


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if value < 1e9 else f"{value:.2e}"


def cells(score: Score) -> list[str]:
    figures = figure(score.value), figure(score.error)
    counts = score.items, score.unparsed, score.truncated, score.failed
    return [escaped(score.label), score.metric, *figures, *map(str, counts), score.partial, escaped(score.scorer)]


def by_model(scores: Sequence[Score]) -> dict[str, list[Score]]:
    models: dict[str, list[Score]] = {}
    for score in scores:
        models.setdefault(score.model, []).append(score)
    return models


class Table(NamedTuple):
    title: str
    rows: list[list[str]]
    """The first is the heading."""
    numbers: range
    """The columns that are set flush right."""


def span(low: float | None, high: float | None, *, form: str = ".2f") -> str:
    return "-" if low is None or high is None else f"{low:{form}} to {high:{form}}"


def side_by_side(scores: Sequence[Score]) -> Table:
    """The overall scores, with a column for each model."""
    models = list(by_model(scores))
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for score in (score for score in scores if score.level == "overall"):
        shown = f"{figure(score.value)} (partial)" if score.partial else figure(score.value)
        rows.setdefault((score.label, score.metric), {})[score.model] = shown
    body = [[escaped(label), metric, *(row.get(it, "-") for it in models)] for (label, metric), row in rows.items()]
    return Table("All models", [["dataset", "metric", *map(escaped, models)], *body], range(2, 2 + len(models)))


def difference_cells(it: Difference) -> dict[str, str]:
    counts = ["-" if flips is None else str(len(flips)) for flips in (it.gained, it.lost)]
    return {
        "difference": "-" if it.value is None else f"{it.value:+.2f}",
        "95% interval": span(it.low, it.high, form="+.2f"),
        "p": "-" if it.p is None else "<0.001" if it.p < 0.001 else f"{it.p:.3f}",
        "items": str(it.items),
        **dict(zip(("gained", "lost"), counts, strict=True)),
        "verdict": it.verdict,
    }


def divergence_cells(it: Divergence) -> dict[str, str]:
    return {
        "tokens": str(it.tokens),
        "KL": f"{it.kl:.3g}",
        "KL's 95% interval": span(*it.kl_interval or (None, None), form=".3g"),
        "same top token, %": f"{it.same_top:.2f}",
        "its 95% interval": span(*it.same_top_interval or (None, None)),
    }


def _tables(results: Results) -> list[Table]:
    models = by_model(results.scores)
    tables = [Table(escaped(model), [list(HEADINGS), *map(cells, own)], _NUMBERS) for model, own in models.items()]
    tables += [side_by_side(results.scores)] if len(models) > 1 else []
    for model, baseline in dict.fromkeys((it.model, it.baseline) for it in results.differences):
        own = [it for it in results.differences if (it.model, it.baseline) == (model, baseline)]
        rows = [[escaped(it.dataset), it.metric, *difference_cells(it).values()] for it in own]
        heading = ["dataset", "metric", *difference_cells(own[0])]
        tables.append(Table(escaped(f"{model} against {baseline}"), [heading, *rows], range(2, 8)))
    if results.divergences:
        rows = [[escaped(it.model), escaped(it.dataset), *divergence_cells(it).values()] for it in results.divergences]
        heading = ["variant", "text", *divergence_cells(results.divergences[0])]
        tables.append(Table("Each variant's predictions against its base's", [heading, *rows], range(2, 7)))
    return tables


def as_text(results: Results) -> str:
    lines = []
    for title, rows, numbers in _tables(results):
        widths = [max(map(wcswidth, column)) for column in zip(*rows, strict=True)]
        lines += ["", title]
        for row in rows:
            pads = [" " * (width - wcswidth(cell)) for cell, width in zip(row, widths, strict=True)]
            padded = (pads[at] + cell if at in numbers else cell + pads[at] for at, cell in enumerate(row))
            lines.append("  ".join(padded).rstrip())
    return "\n".join(lines[1:]) + "\n"


def as_markdown(results: Results) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    lines = []
    for title, (heading, *rows), numbers in _tables(results):
        rule = ["---:" if at in numbers else "---" for at in range(len(heading))]
        lines += ["", f"## {plain(title)}", ""]
        lines += ["| " + " | ".join(map(plain, row)) + " |" for row in (heading, rule, *rows)]
    if results.caveats:
        lines += ["", "## Warnings", ""]
        lines += [f"- {plain(escaped(f'{it.model} on {it.dataset}: {it.text}'))}" for it in results.caveats]
    return "\n".join(lines[1:]) + "\n"


def as_csv(scores: Sequence[Score]) -> str:
    """With a byte-order mark, which Excel needs to read Chinese. No name can start a formula."""

    def no_formula(text: str) -> str:
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    table = csv.writer(out := io.StringIO())
    table.writerow(["model", "level", *HEADINGS, "low", "high"])
    for score in scores:
        label, *rest = cells(score)
        values = ["" if cell == "-" else cell for cell in (*rest, figure(score.low), figure(score.high))]
        table.writerow([no_formula(escaped(score.model)), score.level, no_formula(label), *values])
    return "\ufeff" + out.getvalue()


def as_json(scores: Sequence[Score]) -> str:
    """Overall scores come first."""
    rows = [
        {"model": it.model, "dataset": it.label, "metric": it.metric, "value": it.value, "items": it.items}
        | {"stderr": it.error, "low": it.low, "high": it.high, "partial": it.partial, "level": it.level}
        | {name: getattr(it, name) for name in ("scorer", "replies", "unparsed", "truncated", "failed")}
        for it in sorted(scores, key=lambda score: bool(score.part))
    ]
    return json.dumps(rows, indent=2, ensure_ascii=False) + "\n"


def comparison_json(results: Results) -> str:
    def entry(it: Difference) -> dict[str, Any]:
        flips = {"gained": it.gained, "lost": it.lost}
        listed: dict[str, Any] = {
            key: own and [{"subject": name, "index": at} for name, at in own] for key, own in flips.items()
        }
        return vars(it) | listed

    differences, divergences = map(entry, results.differences), map(dataclasses.asdict, results.divergences)
    return (
        json.dumps({"differences": [*differences], "divergences": [*divergences]}, indent=2, ensure_ascii=False) + "\n"
    )
