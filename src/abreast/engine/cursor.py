"""Reads a choice while another thread adds to it."""

from typing import NamedTuple

import numpy as np

from abreast.core.step import Array, record_type
from abreast.engine.request import Choice, Request


class Delta(NamedTuple):
    text: str
    tokens: list[int]
    records: Array | None
    finish_reason: str | None


class Cursor:
    def __init__(self, request: Request, choice: Choice) -> None:
        self.request, self.choice = request, choice
        self.done = False
        self._chunks = self._tokens = 0

    def read(self) -> Delta | None:
        """All that came since the last call. The writer sets the count after the tokens, and the finish last."""
        choice, top = self.choice, self.request.params.logprobs
        reason, count = choice.finish_reason, choice.count
        if self.done or (count == self._tokens and not reason):
            return None
        chunks = choice.text.chunks[self._chunks :] if choice.text else []
        start, records = choice.sequence.prompt_length, None
        tokens = choice.sequence.tokens[start + self._tokens : start + count].tolist()
        if top is not None:
            size = record_type(top).itemsize
            records = np.frombuffer(choice.records[size * self._tokens : size * count], record_type(top))
        self._chunks, self._tokens, self.done = self._chunks + len(chunks), count, bool(reason)
        return Delta("".join(chunks), tokens, records, reason)
