"""The log's line of statistics, once for each ten seconds in which a model has worked."""

import threading
import time
from collections import Counter
from collections.abc import Callable

from abreast.core.notices import logger

_SECONDS = 10


class StatsLine:
    """For any thread. A period begins with a step, and runs on through any pauses between requests."""

    def __init__(self, model: str, state: Callable[[], tuple[int, int, float]]) -> None:
        """``state`` gives the requests that run, those that wait, and the share of the KV cache in use."""
        self._model, self._state = model, state
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._began: float | None = None
        self._ended = 0.0

    def add(self, began: float, counts: Counter[str]) -> None:
        """Of the step that ``began`` then. The names are those of the metrics' counters, and ``finished``."""
        with self._lock:
            self._began = max(began, self._ended) if self._began is None else self._began
            self._counts.update(counts)
        self.log_if_due()

    def log_if_due(self) -> None:
        with self._lock:
            now = time.monotonic()
            if self._began is None or (seconds := now - self._began) < _SECONDS:
                return
            counts, self._counts, self._began, self._ended = self._counts, Counter(), None, now
        running, waiting, usage = self._state()
        prompt, generated = counts["prompt_tokens"] / seconds, counts["generation_tokens"] / seconds
        drafted, accepted = counts["spec_decode_num_draft_tokens"], counts["spec_decode_num_accepted_tokens"]
        finished = counts["finished"]
        line = (
            f"{self._model}: {prompt:.0f} prompt tokens/s, {generated:.1f} generated tokens/s; requests: "
            f"{finished} finished, {running} running, {waiting} waiting; {usage:.0%} of the KV cache is in use"
        )
        line += f"; {accepted} of {drafted} draft tokens accepted." if drafted else "."
        fields = {
            "model": self._model,
            "seconds": round(seconds, 3),
            "prompt_tokens": counts["prompt_tokens"],
            "generated_tokens": counts["generation_tokens"],
            "draft_tokens": drafted,
            "accepted_tokens": accepted,
            "finished": finished,
            "running": running,
            "waiting": waiting,
            "kv_cache_usage": round(usage, 4),
        }
        logger.info("%s", line, extra={"fields": fields})
