"""Scores by subject, group and dataset. As in OpenCompass, subjects have equal weight, however many items they have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from abreast.evaluate import intervals, metrics
from abreast.evaluate.definition import BY_JUDGE
from abreast.evaluate.grading import Record
from abreast.evaluate.tasks import Task


class Estimate(NamedTuple):
    value: float | None = None
    error: float | None = None
    """The standard error. One item gives none."""
    low: float | None = None
    high: float | None = None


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
    low: float | None
    high: float | None
    items: int
    replies: int
    """More than the items, where an item has several samples or turns. The next three count replies."""
    unparsed: int
    truncated: int
    failed: int
    partial: str
    """Why the score is not that of the whole benchmark. Empty if it is."""
    scorer: str

    @property
    def label(self) -> str:
        return f"{self.dataset}/{self.part}" if self.part else self.dataset


def _estimate(strata: intervals.Strata, metric: str) -> Estimate:
    low, high = None, None
    if metrics.is_percentage(metric) and all(value in (0, 1) for values in strata for value in values):
        low, high = intervals.wilson(strata)
    elif found := intervals.student(strata):
        least, most = (0, 1) if metrics.is_percentage(metric) else (1, 10 if metric == "rating" else float("inf"))
        low, high = max(least, found[0].low), min(most, found[0].high)
    figures = intervals.mean(strata), intervals.standard_error(strata), low, high
    return Estimate(*(it if it is None or not metrics.is_percentage(metric) else 100 * it for it in figures))


def strata_of(task: Task, subjects: Sequence[metrics.Items], metric: str, pooled: bool) -> list[list[float]]:
    groups = [list(metrics.scored(task, items).values()) for items in subjects]
    groups = [[item for group in groups for item in group]] if pooled else groups
    return [metrics.values(task, group, metric) for group in groups if group]


def scorer_of(task: Task, records: Sequence[Record]) -> str:
    if task.definition.scoring not in BY_JUDGE:
        return task.definition.scoring
    return "model-labelled by " + next((record["judge"] for record in records if "judge" in record), "a judge")


def summarise(task: Task, records: Sequence[Record]) -> Iterator[Score]:
    """A group is withheld unless all its subjects are there."""
    definition, by_subject = task.definition, metrics.by_subject(records)
    known, scorer = definition.subjects or {}, scorer_of(task, records)

    def score(level: str, part: str, metric: str, names: Sequence[str], pooled: bool = False) -> Score:
        subjects = [by_subject[name] for name in names]
        own = [record for items in subjects for each in items.values() for record in each]
        failed, unparsed = sum("error" in it for it in own), sum(it.get("prediction", "") is None for it in own)
        strata = strata_of(task, subjects, metric, pooled)
        lacks_a_subject = metric == "perplexity" and not pooled and len(strata) < len(names)
        estimate = _estimate(strata, metric) if strata and failed < len(own) and not lacks_a_subject else Estimate()
        items, whole = sum(map(len, subjects)), sum(task.sizes[name] for name in names)
        short_windows = metric == "perplexity" and task.window_size < definition.window
        gaps = {
            f"{len(names)} of {len(known)} subjects": level == "overall" and len(names) < len(known),
            f"{items} of {whole} items": items < whole,
            f"{failed} failed": failed > 0,
            f"{unparsed} not marked by the judge": unparsed > 0 and definition.scoring in BY_JUDGE,
            f"windows of {task.window_size}, not {definition.window}": short_windows,
        }
        partial = ", ".join(gap for gap, applies in gaps.items() if applies)
        counts = items, len(own), unparsed, sum(bool(record["truncated"]) for record in own), failed
        return Score(task.spec.name, task.data.asked, level, part, metric, *estimate, *counts, partial, scorer)

    groups: dict[str, list[str]] = {}
    for name, (_, *memberships) in known.items():
        for group in memberships:
            groups.setdefault(group, []).append(name)
    for metric in definition.metrics:
        yield from (score("subject", name, metric, [name]) for name in by_subject if name)
        yield from (score("group", it, metric, names) for it, names in groups.items() if by_subject.keys() >= {*names})
        if definition.weighted:
            yield score("overall", "weighted", metric, list(by_subject), pooled=True)
        yield score("overall", "", metric, list(by_subject), definition.pooled)
