"""The report as one HTML page. It has no script and fetches nothing, and the template escapes every value."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from abreast.evaluate import report
from abreast.evaluate.grading import Record
from abreast.evaluate.summary import Score
from abreast.evaluate.tasks import Job, Task

MAX_ANSWERS = 2000
"""The wrong answers shown for one model and dataset, divided among the subjects."""
_KEPT_AT_ENDS = 2000
_POOR_ROUGE = 0.25


class Answer(NamedTuple):
    number: int
    verdict: str
    question: str
    options: list[tuple[str, str, str]]
    """Each one's letter, text and loss."""
    record: Record


def _short(text: str) -> str:
    return text if len(text) <= 2 * _KEPT_AT_ENDS else f"{text[:_KEPT_AT_ENDS]}\n[…]\n{text[-_KEPT_AT_ENDS:]}"


def _verdict(task: Task, record: Record) -> str | None:
    if "error" in record:
        return "failed"
    if "scores" not in record:
        return None
    if record["prediction"] is None:
        return "unparsed"
    value = record["scores"][task.definition.metrics[0]]
    if task.definition.scoring == "rouge":
        return f"rouge1 {100 * value:.0f}" if value < _POOR_ROUGE else None
    return None if value else "wrong"


def _answer(task: Task, job: Job, record: Record, verdict: str) -> Answer:
    if task.definition.scoring == "perplexity":
        return Answer(job.number, verdict, f"Window {job.number}", [], record)
    losses = [f"{loss:.4f}" for loss in record.get("losses", ())]
    options = [(*option, loss) for option, loss in zip(job.item.options.items(), losses, strict=False)]
    return Answer(job.number, verdict, _short(task.question(job)), options, record)


def _wrong(task: Task, records: Sequence[Record]) -> dict[str, Any]:
    judged = [(job, record, _verdict(task, record)) for job, record in zip(task.jobs, records, strict=True)]
    subjects, share = [], max(1, MAX_ANSWERS // len(task.data.subjects))
    for name, group in itertools.groupby(judged, lambda entry: entry[0].subject.name):
        if wrong := [(job, record, verdict) for job, record, verdict in group if verdict]:
            subjects.append((name, len(wrong), [_answer(task, *entry) for entry in wrong[:share]]))
    return {"model": task.spec.name, "dataset": task.data.asked, "subjects": subjects}


def _charts(scores: Sequence[Score]) -> list[dict[str, Any]]:
    """One for each overall score and group. Percentages share a scale, and a perplexity has its own."""
    charts: dict[tuple[str, str], list[Score]] = {}
    for score in sorted(scores, key=lambda score: bool(score.part)):
        if score.level != "subject":
            charts.setdefault((score.label, score.metric), []).append(score)
    return [
        {
            "label": label,
            "metric": metric,
            "scores": own,
            "top": 100 if metric != "perplexity" else max((it.value or 1) + (it.error or 0) for it in own),
        }
        for (label, metric), own in charts.items()
    ]


def as_html(scores: Sequence[Score], records: Mapping[Task, Sequence[Record]]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"figure": report.figure, "cells": report.cells, "short": _short}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(
        models=report.by_model(scores),
        headings=report.HEADINGS,
        charts=_charts(scores),
        wrong=[entry for task, own in records.items() if (entry := _wrong(task, own))["subjects"]],
    )
