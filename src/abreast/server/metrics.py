"""Prometheus metrics under vLLM's names, so that its dashboards work."""

import collections
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from abreast.core.step import PAGE
from abreast.engine.engine import Engine
from abreast.engine.replicas import Replicas, replicas_of, schedulers_of
from abreast.engine.request import Request
from abreast.scheduler.scheduler import Scheduler
from abreast.server.replica_metrics import ReplicaMetrics
from abreast.server.stats_line import StatsLine

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 4) for digit in (1, 1.5, 2, 3, 5, 7.5)]
_COUNTS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, including cached ones.",
    "generation_tokens": "Tokens generated.",
    "num_preemptions": "Sequences that were preempted.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "spec_decode_num_drafts": "Drafts that a step has checked.",
    "spec_decode_num_draft_tokens": "Tokens that speculative decoding has drafted.",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were right.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between the tokens of a request.",
    "time_per_output_token_seconds": "The same, under its older name.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens generated for a request.",
    "request_max_num_generation_tokens": "Tokens in a request's longest choice.",
    "request_params_n": "The n of a request.",
    "request_params_max_tokens": "The max_tokens of a request.",
    "iteration_tokens_total": "Tokens in a step.",
}


@dataclass
class _Times:
    started: float
    first: float = 0.0
    latest: float = 0.0
    counted: int = 0


class Metrics:
    """Updated from the engine's thread, after each step."""

    def __init__(self, engine: Engine, model: str, log: bool, beside: "Metrics | None" = None) -> None:
        """It shares a page with the metrics that it is ``beside``."""
        self._engine, self._labels = engine, {"model_name": model, "engine": "0"}
        self.registry: CollectorRegistry = beside.registry if beside else CollectorRegistry()
        self._families: dict[str, Any] = beside._families if beside else {}
        self.stats_line = StatsLine(model, lambda: (len(self._times), self._queued(), self._usage())) if log else None
        self._arrivals: deque[Request] = deque()
        self._waiting: list[Request] = []
        self._times: dict[Request, _Times] = {}
        self._step: collections.Counter[str] = collections.Counter()
        """What the step adds to each counter."""
        self._seen: weakref.WeakKeyDictionary[Scheduler, dict[str, int]] = weakref.WeakKeyDictionary()
        """Each scheduler's own counts, after the last step. A model that loads again has a new scheduler."""
        self._seen_drafts: weakref.WeakKeyDictionary[Scheduler, dict[int, int]] = weakref.WeakKeyDictionary()
        if not beside:
            ProcessCollector(registry=self.registry)
        self._counters = {name: self._make(Counter, name, doc) for name, doc in _COUNTERS.items()}
        self._histograms = {
            name: self._make(Histogram, name, doc, buckets=_SECONDS if name.endswith("seconds") else _COUNTS)
            for name, doc in _HISTOGRAMS.items()
        }
        self._ends = {
            it: self._make(Counter, "request_success", "Choices that ended.", self._labels | {"finished_reason": it})
            for it in ("stop", "length", "abort", "error")
        }
        self._gauge("num_requests_running", "Requests that have begun.", lambda: len(self._times))
        self._gauge("num_requests_waiting", "Requests in the queue.", self._queued)
        for name in ("kv_cache_usage_perc", "gpu_cache_usage_perc"):
            self._gauge(name, "The share of the KV cache that is in use, from 0 to 1.", self._usage)
        pages = len(self._schedulers) * (engine.plan.limits.pages[0] - 1)
        cache = {"block_size": PAGE, "num_gpu_blocks": pages, "engine": 0}
        cache["enable_prefix_caching"] = engine.config.enable_prefix_caching
        self._make(Gauge, "cache_config_info", "The KV cache.", cache).set(1)
        if isinstance(engine, Replicas):
            self.registry.register(ReplicaMetrics(engine, model))

    @property
    def _schedulers(self) -> Sequence[Scheduler]:
        return schedulers_of(self._engine)

    def _make(self, kind: type, name: str, doc: str, labels: Mapping[str, Any] | None = None, **options: Any) -> Any:
        labels = labels or self._labels
        if name not in self._families:
            self._families[name] = kind(f"vllm:{name}", doc, list(labels), registry=self.registry, **options)
        return self._families[name].labels(**labels)

    def _gauge(self, name: str, doc: str, read: Callable[[], float]) -> None:
        self._make(Gauge, name, doc).set_function(read)

    def _queued(self) -> int:
        return len(self._waiting) + len(self._arrivals)

    def _count(self, name: str, amount: int) -> None:
        self._counters[name].inc(amount)
        self._step[name] += amount

    def _usage(self) -> float:
        """Of the replicas that are up."""
        up = [it.scheduler for it in replicas_of(self._engine) if it.state == "up"] or self._schedulers
        return sum(scheduler.state.usage for scheduler in up) / len(up)

    def page(self) -> bytes:
        return generate_latest(self.registry)

    def expect(self, requests: Sequence[Request]) -> None:
        self._arrivals.extend(requests)

    def after_step(self, began: float, changed: Sequence[Request]) -> None:
        now, engine = time.monotonic(), self._engine
        waiting = self._waiting + [self._arrivals.popleft() for _ in range(len(self._arrivals))]
        self._waiting = [request for request in waiting if not self._begins(request, began)]
        for request in changed:
            if times := self._times.get(request):  # a replica may have ended it before the last call looked
                self._follow(request, times, now)
        for tokens in filter(None, engine.step_sizes if isinstance(engine, Replicas) else [engine.stepped]):
            self._histograms["iteration_tokens_total"].observe(tokens)
        for scheduler in self._schedulers:
            self._read(scheduler)
        if self.stats_line:
            self.stats_line.add(began, self._step)
        self._step.clear()

    def _read(self, scheduler: Scheduler) -> None:
        counts = {
            "num_preemptions": scheduler.preemptions,
            "spec_decode_num_accepted_tokens": scheduler.accepted,
            "spec_decode_num_draft_tokens": scheduler.drafted,
        }
        if counts != (seen := self._seen.get(scheduler, {})):
            self._seen[scheduler] = counts
            for name, count in counts.items():
                self._count(name, count - seen.get(name, 0))
        if (drafts := scheduler.drafts.copy()) != (before := self._seen_drafts.get(scheduler, {})):
            self._seen_drafts[scheduler] = drafts
            for right, count in drafts.items():
                if new := count - before.get(right, 0):
                    self._count_drafts(right, new)

    def _count_drafts(self, right: int, count: int) -> None:
        self._count("spec_decode_num_drafts", count)
        name, doc = "spec_decode_num_accepted_tokens_per_pos", "Drafted tokens that were right, by their place."
        for position in range(right):
            self._make(Counter, name, doc, self._labels | {"position": position}).inc(count)

    def _begins(self, request: Request, began: float) -> bool:
        cached = request.first.cached
        if cached is None and not request.finished:
            return False
        self._times[request] = _Times(max(began, request.arrived))
        if cached is not None and self._engine.config.enable_prefix_caching:
            self._count("prefix_cache_queries", request.prompt_length)
            self._count("prefix_cache_hits", cached)
        return True

    def _follow(self, request: Request, times: _Times, now: float) -> None:
        observed: dict[str, float] = {}
        reasons = [choice.finish_reason for choice in request.choices] if request.finished else []
        fresh = request.generated - times.counted  # read last, since a replica may be adding to it
        times.counted += fresh
        whole = reasons and not {"abort", "error"} & set(reasons)
        if not times.first and (fresh or whole):
            times.first, observed["time_to_first_token_seconds"] = now, now - request.arrived
            self._count("prompt_tokens", request.prompt_length)
        elif fresh:
            observed["inter_token_latency_seconds"] = observed["time_per_output_token_seconds"] = now - times.latest
        if fresh:
            times.latest = now
            self._count("generation_tokens", fresh)
        for reason in reasons:
            self._ends[str(reason)].inc()
        if reasons:
            del self._times[request]
            self._step["finished"] += 1
        if whole:
            observed |= {
                "e2e_request_latency_seconds": now - request.arrived,
                "request_queue_time_seconds": times.started - request.arrived,
                "request_inference_time_seconds": now - times.started,
                "request_prefill_time_seconds": times.first - times.started,
                "request_decode_time_seconds": now - times.first,
                "request_prompt_tokens": request.prompt_length,
                "request_generation_tokens": request.generated,
                "request_max_num_generation_tokens": max(choice.count for choice in request.choices),
                "request_params_n": len(request.choices),
                "request_params_max_tokens": request.max_tokens,
            }
        for name, value in observed.items():
            self._histograms[name].observe(value)
