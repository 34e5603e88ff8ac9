"""Bounds the prompt tokens of a step that a stream waits for, by the time that such steps have taken."""

import time
from collections.abc import Callable

STEP_SECONDS = 0.2
"""A step may take this long, or else ``_SLOWDOWN`` times as long as one that only decodes."""
_SLOWDOWN = 2
"""So prompts get at least half of the time, even where a step's cost is mostly that of reading the weights."""
_LEAST_TOKENS = 8
_STEPS_BETWEEN_MEASUREMENTS = 32


class Pacer:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self._tokens = 0.0
        self._decode_seconds = 0.0
        self._since_decode = _STEPS_BETWEEN_MEASUREMENTS
        self._last_end = -float("inf")

    def limit(self, wanted: int) -> int:
        """While the bound holds prompts back, a step now and then gets none, to time decoding alone."""
        tokens = max(_LEAST_TOKENS, int(self._tokens))
        if tokens >= wanted:
            return wanted
        return tokens if self._since_decode < _STEPS_BETWEEN_MEASUREMENTS else 0

    def record(self, began: float, prompt_tokens: int) -> None:
        """A step has ended. If it was planned while another ran, it began when that one ended."""
        now = self.clock()
        seconds, self._last_end = max(now - max(began, self._last_end), 1e-9), now
        if not prompt_tokens:
            self._decode_seconds, self._since_decode = seconds, 0
            return
        self._decode_seconds, self._since_decode = min(self._decode_seconds, seconds), self._since_decode + 1
        allowed = max(STEP_SECONDS, _SLOWDOWN * self._decode_seconds)
        # Part of a step's time is fixed, so from a step within the bound this errs low, and the next corrects it.
        fitting = prompt_tokens * allowed / seconds
        self._tokens = fitting if seconds > allowed else max(self._tokens, fitting)
