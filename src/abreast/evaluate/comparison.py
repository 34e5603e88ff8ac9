"""Paired comparisons: two models on the same items. Pairing takes the items' difficulty out of the interval."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from abreast.evaluate import intervals, metrics
from abreast.evaluate.grading import Record
from abreast.evaluate.summary import strata_of
from abreast.evaluate.tasks import Task

Records = Mapping[Task, Sequence[Record]]


class Flip(NamedTuple):
    subject: str
    number: int


@dataclass(frozen=True)
class Difference:
    model: str
    baseline: str
    dataset: str
    metric: str
    items: int
    """Those that both have a score for."""
    value: float | None = None
    """The model's score less the baseline's."""
    low: float | None = None
    high: float | None = None
    p: float | None = None
    gained: list[Flip] | None = None
    """The items on which the model scores higher. None where items have no score of their own."""
    lost: list[Flip] | None = None
    verdict: str = "no items in common"


@dataclass(frozen=True)
class Divergence:
    model: str
    baseline: str
    dataset: str
    tokens: int
    kl: float
    kl_interval: intervals.Interval | None
    same_top: float
    """In percent."""
    same_top_interval: intervals.Interval | None


def pairs(tasks: Sequence[Task]) -> Iterator[tuple[Task, Task]]:
    """Each baseline and model. A variant is set against its base, and any other model against each before it."""
    for one, other in itertools.combinations(tasks, 2):
        if one.data is other.data and (other.spec.base == one.spec.name or not (one.spec.base or other.spec.base)):
            yield one, other


def differences(records: Records) -> list[Difference]:
    return [
        _difference(baseline, task, records, metric)
        for baseline, task in pairs(list(records))
        for metric in task.definition.metrics
    ]


def _usable(task: Task, records: Records) -> dict[str, metrics.Items]:
    """A failed request says nothing of the model."""
    return {
        name: {at: own for at, own in metrics.scored(task, items).items() if not any("error" in it for it in own)}
        for name, items in metrics.by_subject(records[task]).items()
    }


def _difference(baseline: Task, task: Task, records: Records, metric: str) -> Difference:
    names = task.spec.name, baseline.spec.name, task.data.asked, metric
    sides = _usable(baseline, records), _usable(task, records)
    common = {name: [at for at in items if at in sides[1].get(name, ())] for name, items in sides[0].items()}
    flips = [Flip(name, at) for name, places in common.items() for at in places]
    if not flips:
        return Difference(*names, 0)
    if metric == "perplexity" and any(len({side[name][at][0]["digest"] for side in sides}) > 1 for name, at in flips):
        return Difference(*names, 0, verdict="not comparable: other tokens")
    shared = [[{at: side[name][at] for at in places} for name, places in common.items() if places] for side in sides]
    before, after = (strata_of(task, subjects, metric, task.definition.pooled) for subjects in shared)
    scale = 100 if metrics.is_percentage(metric) else 1
    strata = [[scale * (b - a) for a, b in zip(*pair, strict=True)] for pair in zip(before, after, strict=True)]
    changes, value = [change for each in strata for change in each], intervals.mean(strata)
    (low, high), p = intervals.student(strata) or ((None, None), None)
    if low is not None and high is not None and metrics.is_percentage(metric) and not metrics.is_ratio(metric):
        low, high = max(low, -100), min(high, 100)
    if value and len(set(changes)) == 1:  # no spread to make an interval of, which is no sign of certainty
        low, high = None, None
    clear = p is not None and p < intervals.ALPHA
    gained, lost = ([it for it, change in zip(flips, changes, strict=True) if sign * change > 0] for sign in (1, -1))
    if len({abs(change) for change in changes} - {0}) <= 1:  # with few flips, the t test is too sure
        p = intervals.sign_test(len(gained), len(lost))
        clear = clear and p < intervals.ALPHA
    verdict = "no clear difference" if any(changes) else "no item differs"
    if clear:
        verdict = "better" if (value > 0) != (metric == "perplexity") else "worse"
    if metrics.is_ratio(metric):
        return Difference(*names, len(flips), value, low, high, p, verdict=verdict)
    return Difference(*names, len(flips), value, low, high, p, gained, lost, verdict)


def divergences(records: Records) -> Iterator[Divergence]:
    """The intervals are over windows, since the tokens of one are not independent."""
    for task, own in records.items():
        if task.spec.base and (windows := [record for record in own if "kl" in record]):
            counts = [record["tokens"][0] for record in windows]
            kl = _over_windows([record["kl"] for record in windows], counts, float("inf"))
            same = _over_windows([100 * record["same_top"] for record in windows], counts, 100)
            yield Divergence(task.spec.name, task.spec.base, task.data.asked, sum(counts), *kl, *same)


def _over_windows(means: list[float], counts: list[int], most: float) -> tuple[float, intervals.Interval | None]:
    found = intervals.student([values := metrics.linearised(means, counts)])
    interval = intervals.Interval(max(0, found[0].low), min(most, found[0].high)) if found else None
    return statistics.fmean(values), interval
