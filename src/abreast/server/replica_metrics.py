"""The metrics of each replica, read when they are asked for."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from abreast.engine.replicas import Replicas


class ReplicaMetrics(Collector):
    def __init__(self, engine: Replicas, model: str) -> None:
        self._engine, self._model = engine, model

    def collect(self) -> Iterator[Metric]:
        replicas, requests = self._engine.replicas, Counter(self._engine.router.places.copy().values())
        for kind, name, doc, values in (
            (GaugeMetricFamily, "up", "1 while it takes requests.", [it.state == "up" for it in replicas]),
            (GaugeMetricFamily, "requests", "Its open requests.", [requests[it.index] for it in replicas]),
            (CounterMetricFamily, "failures", "Times that it went down.", [it.failures for it in replicas]),
        ):
            family = kind(f"abreast:replica_{name}", doc, labels=["model_name", "replica"])
            for index, value in enumerate(values):
                family.add_metric([self._model, str(index)], value)
            yield family
        moved = CounterMetricFamily("abreast:requests_moved", "Requests that left a replica.", labels=["model_name"])
        moved.add_metric([self._model], self._engine.moved)
        yield moved
