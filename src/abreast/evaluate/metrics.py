"""From records to one value for each item, whose mean is the score. An item's samples and turns count as one item."""

import math
import statistics
from collections.abc import Sequence

from abreast.evaluate.definition import BY_JUDGE
from abreast.evaluate.grading import Record
from abreast.evaluate.tasks import Task

Items = dict[int, list[Record]]
"""Each item's records, by its index."""


def by_subject(records: Sequence[Record]) -> dict[str, Items]:
    subjects: dict[str, Items] = {}
    for record in records:
        subjects.setdefault(record["subject"], {}).setdefault(record["index"], []).append(record)
    return subjects


def is_percentage(metric: str) -> bool:
    return metric not in ("perplexity", "rating")


def is_ratio(metric: str) -> bool:
    """Of two sums over items, so that no item has a score of its own."""
    return metric == "perplexity" or metric.startswith("instruction_")


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples hold a right one (Chen et al., 2021).

    A judge may have marked fewer than k, and then all of those are taken.
    """
    taken = min(k, samples)
    return 1 - math.comb(samples - right, taken) / math.comb(samples, taken)


def scored(task: Task, items: Items) -> Items:
    """A failed reply scores nothing. But a window without a loss, or a reply without a judge's mark, is left out."""
    if task.definition.scoring not in (*BY_JUDGE, "perplexity"):
        return items
    kept = {index: [it for it in own if it.keys() & {"scores", "losses"}] for index, own in items.items()}
    return {index: own for index, own in kept.items() if own}


def values(task: Task, items: Sequence[Sequence[Record]], metric: str) -> list[float]:
    """A percentage is given as a share."""
    if metric == "perplexity":
        losses = linearised([own[0]["losses"][0] for own in items], [own[0]["tokens"][0] for own in items])
        mean = statistics.fmean(losses)
        return [math.exp(min(mean, 300)) * (1 + loss - mean) for loss in losses]
    main = task.definition.metrics[0]
    if metric.startswith("pass@") and metric != main:
        k = int(metric.removeprefix("pass@"))
        return [pass_at(k, len(own), sum(it.get("scores", {}).get(main, 0) for it in own)) for own in items]
    means = [statistics.fmean(record.get("scores", {}).get(metric, 0) for record in own) for own in items]
    if metric.startswith("instruction_"):
        return linearised(means, [max(len(record.get("followed", "?")) for record in own) for own in items])
    return means


def linearised(means: Sequence[float], weights: Sequence[float]) -> list[float]:
    """Values whose plain mean is the weighted one, and whose spread gives its error (the delta method)."""
    total = math.fsum(weights)
    mean = math.fsum(value * weight for value, weight in zip(means, weights, strict=True)) / total
    return [mean + (value - mean) * weight * len(means) / total for value, weight in zip(means, weights, strict=True)]
