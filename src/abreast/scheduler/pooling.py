"""The schedulers of models that give a vector for each sequence, and sample nothing."""

import itertools
from array import array
from dataclasses import replace

import numpy as np

from abreast.core.sizes import ceil_div
from abreast.core.step import NO_LOGPROBS, NO_MASK, NOT_FINITE, PAGE, PICK, Array, Picked, Step
from abreast.scheduler.batch import NO_COPIES, NO_EDITS, NO_MASKS, Plan, Span
from abreast.scheduler.scheduler import Scheduler, TokenRun
from abreast.scheduler.sequence import Sequence


class PooledSequence(Sequence):
    pooled_from = 0
    """An encoder pools the tokens from this one on."""
    first_segment: int | None = None
    """Of a pair whose second text has token type 1, the tokens that have type 0."""


def _picks(rows: list[int]) -> Array:
    picks = np.zeros(len(rows), PICK)
    picks["row"], picks["top"], picks["mask"] = rows, NO_LOGPROBS, NO_MASK
    return picks


class PoolingScheduler(Scheduler):
    """For a decoder. Its prompts are chunked and cached like any others, and the last token gives the vector."""

    def plan(self) -> Plan | None:
        if plan := super().plan():
            ends = [stop == len(sequence.tokens) for sequence, _, stop, _ in plan.spans]
            plan.step = replace(plan.step, picks=_picks((plan.step.starts[1:][ends] - 1).tolist()))
            plan.first_picks = [0, *itertools.accumulate(map(int, ends))]
        return plan

    def commit(self, plan: Plan, picked: Picked) -> list[TokenRun]:
        """A run has no tokens, and the vector as its records."""
        if plan not in self.overlap.plans:
            return []
        self.overlap.plans.remove(plan)
        runs, vectors = [], picked.words.view(np.float32).reshape(max(1, len(plan.step.picks)), -1)
        finite = np.asarray(np.isfinite(vectors).all(1))
        for (sequence, start, stop, _), pick in zip(plan.spans, plan.first_picks, strict=False):
            if sequence not in plan.live:
                continue
            if stop == len(sequence.tokens) and not finite[pick]:
                self.state.forget(sequence)
                runs.append(TokenRun(sequence, [], failure=NOT_FINITE))
                continue
            sequence.computed = stop
            self.state.advance(sequence, start)
            if stop == len(sequence.tokens):
                runs.append(TokenRun(sequence, [], vectors[pick]))
        return runs


class EncoderScheduler(PoolingScheduler):
    """Sequences run whole, end to end in a step, and hold no pages. Flows take turns by sequence."""

    def plan(self) -> Plan | None:
        spans, room, began = dict[Sequence, Span](), self._budget, self.pacer.clock()
        while len(spans) < self._max_sequences and (queue := self.waiting.oldest()):
            sequence = queue.head
            if (room := room - len(sequence.tokens)) < 0:
                break
            self.waiting.start(sequence)
            self.state.admit(sequence, 0)
            self._start_running(sequence, 0)
            sequence.planned, spans[sequence] = len(sequence.tokens), Span(sequence, 0, len(sequence.tokens))
        if not spans:
            return None
        step = _step([sequence for sequence in spans if isinstance(sequence, PooledSequence)])
        plan = Plan(step, list(spans.values()), list(range(len(spans) + 1)), 0, spans, len(step.tokens), began)
        self.overlap.plans.append(plan)
        return plan


def _step(sequences: list[PooledSequence]) -> Step:
    """Its slots and tables are those of the null page."""
    tokens, lengths = array("i"), [len(sequence.tokens) for sequence in sequences]
    for sequence in sequences:
        tokens += sequence.tokens
    starts = np.array([0, *itertools.accumulate(lengths)], np.int32)
    positions = np.arange(len(tokens), dtype=np.int32) - np.repeat(starts[:-1], lengths)
    types = positions >= np.repeat([it.first_segment or len(it.tokens) for it in sequences], lengths)
    slots = np.zeros((1, len(tokens)), np.int32)
    tables = np.zeros((1, len(sequences), ceil_div(max(lengths), PAGE)), np.int32)
    picks = _picks([start + it.pooled_from for start, it in zip(starts.tolist(), sequences, strict=False)])
    arrays = np.frombuffer(tokens, np.int32), positions, slots, starts, tables, NO_COPIES, picks, NO_EDITS, NO_MASKS
    return Step(*arrays, types=types.astype(np.int32))
