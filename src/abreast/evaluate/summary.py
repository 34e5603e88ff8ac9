"""Scores by subject, group and dataset. As in OpenCompass, subjects have equal weight, however many items they have."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from abreast.evaluate.grading import Record
from abreast.evaluate.tasks import Task


class Estimate(NamedTuple):
    value: float | None
    error: float | None
    """The standard error. One item gives none."""


@dataclass(frozen=True)
class Score:
    model: str
    dataset: str
    level: str
    """``subject``, ``group`` or ``overall``."""
    part: str
    metric: str
    value: float | None
    error: float | None
    items: int
    unparsed: int
    truncated: int
    failed: int
    partial: str
    """Why the score is not that of the whole benchmark. Empty if it is."""

    @property
    def label(self) -> str:
        return f"{self.dataset}/{self.part}" if self.part else self.dataset


def _mean(values: Sequence[float]) -> Estimate:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return Estimate(statistics.fmean(values), error)


def _perplexity(records: Sequence[Record]) -> Estimate:
    """Over all tokens. The error is that of a ratio of sums over windows."""
    windows = [(record["losses"][0], record["tokens"][0]) for record in records if "error" not in record]
    if not windows:
        return Estimate(None, None)
    tokens = sum(count for _, count in windows)
    mean = math.fsum(loss * count for loss, count in windows) / tokens
    value = math.exp(min(mean, 700))
    spread = _mean([(loss - mean) * count * len(windows) / tokens for loss, count in windows]).error
    return Estimate(value, None if spread is None else value * spread)


def _estimate(records: Sequence[Record], metric: str) -> Estimate:
    """A failed item scores nothing."""
    if metric == "perplexity":
        return _perplexity(records)
    if all("error" in record for record in records):
        return Estimate(None, None)
    return _mean([100.0 * record.get("scores", {}).get(metric, 0) for record in records])


def _over_subjects(subjects: Sequence[Sequence[Record]], metric: str) -> Estimate:
    each = [_estimate(records, metric) for records in subjects]
    values = [it.value for it in each if it.value is not None]
    errors = [it.error for it in each if it.error is not None]
    error = math.hypot(*errors) / len(each) if len(errors) == len(each) else None
    if not values or (metric == "perplexity" and len(values) < len(each)):
        return Estimate(None, None)
    return Estimate(math.fsum(values) / len(each), error)


def summarise(task: Task, records: Sequence[Record]) -> Iterator[Score]:
    """A group is withheld unless all its subjects are there."""
    definition, by_subject = task.definition, dict[str, list[Record]]()
    for record in records:
        by_subject.setdefault(record["subject"], []).append(record)
    known = definition.subjects or {}

    def score(level: str, part: str, metric: str, names: Sequence[str], pooled: bool = False) -> Score:
        own = [record for name in names for record in by_subject[name]]
        estimate = _estimate(own, metric) if pooled else _over_subjects([by_subject[name] for name in names], metric)
        failed, whole = sum("error" in record for record in own), sum(task.sizes[name] for name in names)
        short_windows = metric == "perplexity" and task.window_size < definition.window
        gaps = {
            f"{len(names)} of {len(known)} subjects": level == "overall" and len(names) < len(known),
            f"{len(own)} of {whole} items": len(own) < whole,
            f"{failed} failed": failed > 0,
            f"windows of {task.window_size}, not {definition.window}": short_windows,
        }
        partial = ", ".join(gap for gap, applies in gaps.items() if applies)
        unparsed = sum(record.get("prediction", "") is None for record in own)
        counts = len(own), unparsed, sum(bool(record["truncated"]) for record in own), failed
        return Score(task.spec.name, task.data.asked, level, part, metric, *estimate, *counts, partial)

    groups: dict[str, list[str]] = {}
    for name, (_, *memberships) in known.items():
        for group in memberships:
            groups.setdefault(group, []).append(name)
    for metric in definition.metrics:
        yield from (score("subject", name, metric, [name]) for name in by_subject if name)
        yield from (score("group", it, metric, names) for it, names in groups.items() if by_subject.keys() >= {*names})
        if definition.weighted:
            yield score("overall", "weighted", metric, list(by_subject), pooled=True)
        yield score("overall", "", metric, list(by_subject))
