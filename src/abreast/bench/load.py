"""Load on a server, and its figures. The lines and JSON keys are those of ``vllm bench serve``."""

import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from abreast.bench.client import Outcome
from abreast.core.notices import progress

METRICS = {
    "ttft": "Time to First Token",
    "tpot": "Time per Output Token (excl. 1st token)",
    "itl": "Inter-token Latency",
    "e2el": "End-to-end Latency",
}


class Arrivals(NamedTuple):
    rate: float
    burstiness: float
    """The shape of the gamma distribution of gaps. 1 is a Poisson process."""
    concurrency: int


def drive(
    calls: Sequence[Callable[[], Outcome]], arrivals: Arrivals, rng: random.Random, show: bool
) -> tuple[list[Outcome], float]:
    """Each call runs in a thread of its own. One that waits for a free slot is timed from when it is sent."""
    outcomes, free, threads = [Outcome()] * len(calls), threading.Semaphore(arrivals.concurrency), []
    with progress("requests", len(calls), show=show, delay=2, unit="") as bar:

        def run(index: int) -> None:
            try:
                outcomes[index] = calls[index]()
                bar.update()
            finally:
                free.release()

        began = due = time.perf_counter()
        for index in range(len(calls)):
            time.sleep(max(0, due - time.perf_counter()))
            free.acquire()
            threads.append(threading.Thread(target=run, args=(index,), daemon=True))
            threads[-1].start()
            if arrivals.rate < float("inf"):
                due += rng.gammavariate(arrivals.burstiness, 1 / (arrivals.rate * arrivals.burstiness))
        for thread in threads:
            thread.join()
        return outcomes, time.perf_counter() - began


def _times(outcome: Outcome) -> dict[str, list[float]]:
    first, last = outcome.arrivals[0], outcome.arrivals[-1]
    each = [(last - first) / (outcome.output_tokens - 1)] if outcome.output_tokens > 1 else []
    return {"ttft": [first], "tpot": each, "itl": np.diff(outcome.arrivals).tolist(), "e2el": [last]}


def report(
    outcomes: Sequence[Outcome],
    seconds: float,
    metrics: Sequence[str],
    percentiles: Sequence[float],
    goodput: Mapping[str, float],
) -> dict[str, Any]:
    done = [outcome for outcome in outcomes if not outcome.error]
    times, figures = [_times(outcome) for outcome in done], {}
    prompt_tokens, output_tokens = sum(it.prompt_tokens for it in done), sum(it.output_tokens for it in done)

    def line(label: str, key: str, value: float) -> None:
        figures[key] = value
        print(f"{label + ':':<40} {value:{'d' if isinstance(value, int) else '.2f'}}")

    print(f"{' Serving Benchmark Result ':=^50}")
    line("Successful requests", "completed", len(done))
    line("Failed requests", "failed", len(outcomes) - len(done))
    line("Benchmark duration (s)", "duration", seconds)
    line("Total input tokens", "total_input_tokens", prompt_tokens)
    line("Total generated tokens", "total_output_tokens", output_tokens)
    line("Request throughput (req/s)", "request_throughput", len(done) / seconds)
    if goodput:
        good = sum(all(1000 * it <= most for name, most in goodput.items() for it in own[name]) for own in times)
        line("Request goodput (req/s)", "request_goodput", good / seconds)
    line("Output token throughput (tok/s)", "output_throughput", output_tokens / seconds)
    line("Total token throughput (tok/s)", "total_token_throughput", (prompt_tokens + output_tokens) / seconds)
    for name in metrics:
        values = 1000 * np.array([value for own in times for value in own[name]] or [0.0])
        print(f"{METRICS[name]:-^50}")
        line(f"Mean {name.upper()} (ms)", f"mean_{name}_ms", float(values.mean()))
        line(f"Median {name.upper()} (ms)", f"median_{name}_ms", float(np.median(values)))
        figures[f"std_{name}_ms"] = float(values.std())
        for share in percentiles:
            line(f"P{share:g} {name.upper()} (ms)", f"p{share:g}_{name}_ms", float(np.percentile(values, share)))
    print("=" * 50)
    return figures
