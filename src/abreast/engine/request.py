"""A request's life: its choices take tokens until each finds its reason to stop."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from abreast.api.lora import LoRARequest
from abreast.api.outputs import CompletionOutput, RequestOutput
from abreast.api.sampling_params import SamplingParams
from abreast.core.step import Array, record_type
from abreast.engine.logprobs import LogprobTable
from abreast.scheduler.scheduler import Scheduler, TokenRun
from abreast.scheduler.sequence import AdapterId, Sequence, common_length
from abreast.text.chat.shape import ReplyShape, ThinkBlock
from abreast.text.guide import Guide
from abreast.text.pieces import Pieces
from abreast.text.reply import ReplyText

OVERFLOWED = "The model's numbers overflowed to NaN or infinity."
"""How the ``error`` of such a request begins."""


def reply_text(pieces: Pieces, params: SamplingParams, shape: ReplyShape | None) -> ReplyText:
    silent = (shape.silent if shape else pieces.silent) if params.skip_special_tokens else ()
    rewrite = ThinkBlock(shape) if shape and shape.as_think_block else None
    return ReplyText(pieces, params.stop or (), params.include_stop_str_in_output, silent, rewrite)


@dataclass(eq=False)
class Choice:
    sequence: Sequence
    text: ReplyText | None
    guide: Guide | None = None
    count: int = 0
    """The tokens whose text and records are in place."""
    records: bytearray = field(default_factory=bytearray)
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finish(self, reason: str, stop: int | str | None = None) -> None:
        """Drops the tokens past the stop first, since a reader in another thread trusts them once it has finished."""
        del self.sequence.tokens[self.sequence.prompt_length + self.count :]
        if self.text:
            self.text.finish()
        if self.guide:
            self.guide.close()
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
    own_fault: bool = False
    """The error comes from what was asked, and not from the engine."""
    on_finish: Callable[["Request"], None] | None = None
    arrived: float = field(default_factory=time.monotonic)
    lora_request: LoRARequest | None = None
    """As the caller gave it, for the output."""
    shape: ReplyShape | None = None
    """Of the reply to a chat."""
    saw_error: bool = False
    """It was running on a replica when a step raised."""
    pooled: Array | None = None
    """The embedding in float32, or a pair's one score, once a request for that has finished without error."""

    def use_adapter(self, adapter: AdapterId | None) -> None:
        """Before it is submitted."""
        for sequence in (self.first, *(choice.sequence for choice in self.choices)):
            sequence.adapter = adapter

    def start(self, scheduler: Scheduler) -> None:
        """After ``withdraw`` it goes on where it was, and ahead of the requests of its flow that have not begun."""
        self._choice_of = {choice.sequence: choice for choice in self.choices}
        first, *others = self.sequences
        for sequence in (first, *others):
            sequence.owner = self
        scheduler.add(first, first=self.first.cached is not None)
        for sequence in others:
            scheduler.fork(first, sequence, common_length(first.tokens, sequence.tokens))

    def withdraw(self, scheduler: Scheduler) -> None:
        """So that it can start in another. None of its sequences may be running."""
        for sequence in reversed(self.sequences):
            self._retire(sequence, scheduler)
            sequence.rank, sequence.last_step = (), 0

    def slow_guide(self, run: TokenRun) -> Guide | None:
        """The guide that has to follow this run's token, if that takes too long to be done between steps.

        The masks along a draft have just been made, and so are fast.
        """
        if len(run.tokens) != 1 or run.tokens[-1] in self.eos:
            return None
        guide = self._choice_of[run.sequence].guide
        return guide if guide and guide.is_slow else None

    def take(self, run: TokenRun, scheduler: Scheduler) -> None:
        sequence, tokens, records, _ = run
        choice = self._choice_of[sequence]
        for index, token in enumerate(tokens):
            if not choice.finish_reason:
                self.advance(choice, token, None if records is None else records[index : index + 1])
        if not tokens:
            choice.finish("length")
        if choice.finish_reason:
            self._retire(choice.sequence, scheduler)

    def end(self, reason: str, scheduler: Scheduler) -> None:
        for choice in reversed(self.choices):
            if not choice.finish_reason:
                self._retire(choice.sequence, scheduler)
                choice.finish(reason)

    @staticmethod
    def _retire(sequence: Sequence, scheduler: Scheduler) -> None:
        scheduler.remove(sequence)
        sequence.owner = None

    @property
    def first(self) -> Sequence:
        """The one that computes the prompt."""
        return self.choices[0].sequence

    @property
    def sequences(self) -> list[Sequence]:
        """Those that have not ended."""
        return [choice.sequence for choice in self.choices if not choice.finish_reason]

    @property
    def width(self) -> int:
        """The most sequences that it has at once."""
        return len(self.choices)

    @property
    def finished(self) -> bool:
        return all(choice.finish_reason for choice in reversed(self.choices))

    @property
    def prompt_length(self) -> int:
        return self.choices[0].sequence.prompt_length

    @property
    def generated(self) -> int:
        return sum(choice.count for choice in self.choices)

    def advance(self, choice: Choice, token: int, record: Array | None) -> None:
        """Takes the next of the tokens that the scheduler has appended."""
        params, count = self.params, choice.count + 1
        if record is not None:
            choice.records += record.tobytes()
        at_end, stop = token in self.eos, None
        if choice.text and (not at_end or params.include_stop_str_in_output):
            stop = choice.text.add(token, count > params.min_tokens)
        choice.count = count
        if at_end:
            choice.finish("stop")
        elif stop is not None or token in (params.stop_token_ids or ()):
            choice.finish("stop", token if stop is None else stop)
        elif choice.guide and choice.guide.complete(choice.sequence.tokens[self.prompt_length :][:count]):
            choice.finish("stop")
        elif count == self.max_tokens:
            choice.finish("length")

    def table(self, records: Array, blank_first: bool, compact: bool = False) -> Any:
        """``compact`` leaves logprobs as a table, where a list of dicts would not fit in the plan."""
        made = LogprobTable(records, self.pieces.text if self.pieces else None, blank_first)
        return made if compact else list(made)

    def output(self, compact: bool = False) -> RequestOutput:
        outputs = []
        for index, choice in enumerate(self.choices):
            total = logprobs = None
            if self.params.logprobs is not None:
                records = np.frombuffer(choice.records, record_type(self.params.logprobs))
                total, logprobs = math.fsum(records["logprob"].tolist()), self.table(records, False, compact)
            text = "".join(choice.text.chunks) if choice.text else ""
            tokens = choice.sequence.tokens[self.prompt_length :].tolist()
            outputs.append(
                CompletionOutput(index, text, tokens, total, logprobs, choice.finish_reason, choice.stop_reason)
            )
            outputs[-1].message = self.message(choice)
        return self.around(outputs, self.finished, compact)

    def message(self, choice: Choice) -> dict[str, Any] | None:
        if not (self.shape and choice.text and choice.finish_reason):
            return None
        return self.shape.message("".join(choice.text.chunks), choice.finish_reason)

    def around(self, outputs: list[CompletionOutput], finished: bool, compact: bool) -> RequestOutput:
        first = self.first
        scores = (
            None if self.params.prompt_logprobs is None else self.table(first.scores[: first.scored], True, compact)
        )
        prompt = first.tokens[: self.prompt_length].tolist()
        return RequestOutput(
            self.id, self.prompt, prompt, scores, outputs, finished, first.cached or 0, None, self.lora_request
        )
