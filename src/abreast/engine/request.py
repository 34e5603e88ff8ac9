"""A request's life: its choices take tokens until each finds its reason to stop."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from abreast.core.outputs import CompletionOutput, RequestOutput
from abreast.core.sampling_params import SamplingParams
from abreast.core.step import Array, record_type
from abreast.engine.logprobs import LogprobTable
from abreast.scheduler.sequence import Sequence
from abreast.text.pieces import Pieces
from abreast.text.reply import ReplyText


@dataclass(eq=False)
class Choice:
    sequence: Sequence
    text: ReplyText | None
    records: bytearray = field(default_factory=bytearray)
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finish(self, reason: str, stop: int | str | None = None) -> None:
        if self.text:
            self.text.finish()
        self.stop_reason, self.finish_reason = stop, reason


@dataclass(eq=False)
class Request:
    id: str
    prompt: str | None
    params: SamplingParams
    """Checked, with the counts of logprobs as plain numbers."""
    max_tokens: int
    """Within the context."""
    eos: Collection[int]
    pieces: Pieces | None
    choices: list[Choice]
    error: str | None = None
    on_finish: Callable[["Request"], None] | None = None

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in reversed(self.choices))

    @property
    def prompt_length(self) -> int:
        return self.choices[0].sequence.prompt_length

    @property
    def generated(self) -> int:
        return sum(len(choice.sequence.tokens) for choice in self.choices) - len(self.choices) * self.prompt_length

    def advance(self, choice: Choice, token: int, record: Array | None) -> None:
        """Takes a token that the scheduler has appended."""
        params, count = self.params, len(choice.sequence.tokens) - choice.sequence.prompt_length
        if record is not None:
            choice.records += record.tobytes()
        at_end, stop = token in self.eos, None
        if choice.text and (not at_end or params.include_stop_str_in_output):
            stop = choice.text.add(token, may_stop=count > params.min_tokens)
        if at_end:
            choice.finish("stop")
        elif stop is not None or token in (params.stop_token_ids or ()):
            choice.finish("stop", token if stop is None else stop)
        elif count == self.max_tokens:
            choice.finish("length")

    def output(self, compact: bool = False) -> RequestOutput:
        """``compact`` leaves logprobs as tables, where lists of dicts would not fit in the plan."""

        def table(records: Array, blank_first: bool) -> Any:
            made = LogprobTable(records, self.pieces.text if self.pieces else None, blank_first)
            return made if compact else list(made)

        outputs = []
        for index, choice in enumerate(self.choices):
            total = logprobs = None
            if self.params.logprobs is not None:
                records = np.frombuffer(choice.records, record_type(self.params.logprobs))
                total, logprobs = math.fsum(records["logprob"].tolist()), table(records, False)
            text = "".join(choice.text.chunks) if choice.text else ""
            tokens = choice.sequence.tokens[self.prompt_length :].tolist()
            outputs.append(
                CompletionOutput(index, text, tokens, total, logprobs, choice.finish_reason, choice.stop_reason)
            )
        first = self.choices[0].sequence
        scores = None if self.params.prompt_logprobs is None else table(first.scores[: first.scored], True)
        prompt = first.tokens[: self.prompt_length].tolist()
        return RequestOutput(self.id, self.prompt, prompt, scores, outputs, self.finished, first.cached or 0)
