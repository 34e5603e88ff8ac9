"""The server's metrics for an engine in a program, in the types of ``vllm.v1.metrics.reader``."""

import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.server.metrics import Metrics


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """A count for each position of a draft."""

    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """By upper bound, how many values were at most that."""


def record(engine: Engine) -> Metrics:
    """Wraps this engine's ``submit`` and ``step``, so that they are counted whoever calls them."""
    weak: Any = weakref.proxy(engine)  # without a cycle, dropping an LLM frees it at once
    metrics, kind = Metrics(weak, engine.config.model, log=False), type(engine)

    def submit(request: Request, *flow: Any) -> None:
        metrics.expect([request])
        kind.submit(weak, request, *flow)

    def step() -> None:
        began = time.monotonic()
        kind.step(weak)
        metrics.after_step(began, list(weak._changed))

    vars(engine).update(submit=submit, step=step)
    return metrics


def snapshot(metrics: Metrics) -> Iterator[Metric]:
    for family in text_string_to_metric_families(metrics.page().decode()):
        name, samples = family.name, family.samples
        if not name.startswith("vllm:") or name.endswith("_created"):
            continue
        if family.type == "histogram":  # one engine has one set of labels
            whole = {it.name.removeprefix(name): it for it in samples}
            buckets = {it.labels["le"]: int(it.value) for it in samples if "le" in it.labels}
            yield Histogram(name, whole["_sum"].labels, int(whole["_count"].value), whole["_sum"].value, buckets)
        elif name.endswith("_per_pos"):
            labels = {key: it for key, it in samples[0].labels.items() if key != "position"}
            yield Vector(name, labels, [int(it.value) for it in samples])
        elif family.type == "counter":
            yield from (Counter(name, it.labels, int(it.value)) for it in samples)
        else:
            yield from (Gauge(name, it.labels, it.value) for it in samples)
