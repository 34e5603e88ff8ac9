"""The two measurements. Their lines and JSON keys are those of ``vllm bench``."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from abreast.bench.engines import BenchEngine
from abreast.bench.workloads import Job
from abreast.core.errors import ConfigError
from abreast.core.notices import progress

_PERCENTILES = (10, 25, 50, 75, 90, 99)


def ordinary_tokens(engine: BenchEngine) -> list[int]:
    tokenizer = engine.model.tokenizer
    special = frozenset() if tokenizer is None else tokenizer.pieces.special
    return [token for token in range(engine.model.sampleable) if token not in special]


def check_fit(engine: BenchEngine, tokens: int) -> None:
    """A reply that the context cut short would make the figures wrong."""
    if tokens > engine.context:
        can_grow = tokens <= engine.model.program.context
        raise ConfigError(
            f"A prompt and its reply take up to {tokens} tokens, and the context is {engine.context}. "
            f"Lower --input-len or --output-len{', or raise --max-model-len' if can_grow else ''}."
        )


def throughput(engine: BenchEngine, jobs: Sequence[Job]) -> dict[str, Any]:
    began = time.perf_counter()
    made = engine.run(jobs, show_progress=True)
    elapsed = time.perf_counter() - began
    given = sum(len(job.prompt) for job in jobs)
    print(
        f"Throughput: {len(jobs) / elapsed:.2f} requests/s, {(given + made) / elapsed:.2f} total tokens/s, "
        f"{made / elapsed:.2f} output tokens/s\nTotal num prompt tokens:  {given}\nTotal num output tokens:  {made}"
    )
    return {
        "elapsed_time": elapsed,
        "num_requests": len(jobs),
        "total_num_tokens": given + made,
        "requests_per_second": len(jobs) / elapsed,
        "tokens_per_second": (given + made) / elapsed,
    }


def latency(engine: BenchEngine, jobs: Sequence[Job], warm_ups: int, rounds: int) -> dict[str, Any]:
    times = []
    with progress("iterations", warm_ups + rounds, delay=2) as bar:
        for _ in range(warm_ups + rounds):
            began = time.perf_counter()
            engine.run(jobs, show_progress=False)
            times.append(time.perf_counter() - began)
            bar.update()
    times = times[warm_ups:]
    percentiles = dict(zip(_PERCENTILES, np.percentile(times, _PERCENTILES).tolist(), strict=True))
    print(f"Avg latency: {sum(times) / rounds} seconds")
    for share, seconds in percentiles.items():
        print(f"{share}% percentile latency: {seconds} seconds")
    return {"avg_latency": sum(times) / rounds, "latencies": times, "percentiles": percentiles}
