"""From the spans that the scheduler chose to a step's flat arrays."""

import struct
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from abreast.core.feed import FedStep
from abreast.core.step import EDIT, NO_MASK, PAGE, PICK, SAMPLE, Array, Step
from abreast.scheduler.feeds import ONLY_TOKEN, Feeds
from abreast.scheduler.sampling import noise
from abreast.scheduler.sequence import FOREVER, Sequence, Template
from abreast.scheduler.state import Copies, StateManager
from abreast.scheduler.steady import FEWEST, SteadyRows, steady_rows

NO_DRAFT = array("i")
NO_COPIES, NO_EDITS, NO_MASKS = np.zeros((0, 3), np.int32), np.zeros(0, EDIT), np.zeros((0, 0), np.int32)
_NO_STATES = np.zeros(0, np.int32)
_PICK = struct.Struct("7i3fd")
_MANY_SLOTS = 64
"""From here on, NumPy finds them sooner than a loop does."""


class Span(NamedTuple):
    """The positions of one sequence that a step computes. The token at the last may be one that is fed forward."""

    sequence: Sequence
    start: int
    stop: int
    draft: "array[int]" = NO_DRAFT
    """Guesses at the tokens after ``stop``, which are computed too."""

    @property
    def scored(self) -> range:
        """The positions whose logits score the prompt's next token."""
        sequence = self.sequence
        return range(max(self.start, sequence.scored - 1), min(self.stop, len(sequence.scores) - 1))

    @property
    def samples(self) -> bool:
        return self.stop >= len(self.sequence.tokens) and self.sequence.sampling is not None


@dataclass(eq=False, slots=True)
class Plan:
    """It is in flight until it is committed or abandoned. Steps run, and are committed, in the order of planning."""

    step: Step
    spans: list[Span]
    first_picks: list[int]
    """Of each span, and then where the last one's end."""
    steady: int
    """The first so many spans each have one token that has been sampled, no draft and one pick."""
    live: dict[Sequence, Span]
    """The spans whose sequences have been neither removed nor preempted since."""
    prompt_tokens: int
    began: float


@dataclass(slots=True)
class Batch:
    """A step while it is planned."""

    tokens: int
    """Of its budget, what is left."""
    edit_bytes: int
    """The same for edits to logits. The last sequence to be given some may overdraw it."""
    feeds: Feeds | None
    """If tokens may be fed forward, and edits kept on the device."""
    spans: dict[Sequence, Span] = field(default_factory=dict)
    copies: Copies = field(default_factory=list)
    coming: set[bytes] = field(default_factory=set)
    """The names of pages that running sequences are about to compute."""
    may_admit: bool = True

    def fit_edits(self, sequence: Sequence) -> bool:
        """Counts the edits of a sequence that samples. One that finds no room also gives up its memory for them."""
        if sequence.edits is None:
            return True
        if self.edit_bytes <= 0:
            sequence.edits.release()
            return False
        self.edit_bytes -= sequence.edits.size(max(len(sequence.tokens), sequence.planned + 1), sequence.prompt_length)
        return True


class Picks:
    """A step's picks, with their edits and masks."""

    __slots__ = ("_edit_count", "_edits", "_feeds", "_mask_count", "_masks", "_records", "count")

    def __init__(self, feeds: Feeds | None) -> None:
        self._edits: list[bytearray] = []
        self._feeds, self._records, self._masks = feeds, bytearray(), bytearray()
        self.count = self._edit_count = self._mask_count = 0

    def begin_with(self, steady: SteadyRows) -> None:
        self._records, self.count = steady.picks, len(steady.picks) // PICK.itemsize
        if self._feeds:
            self._feeds.extend(steady.feeds)

    def score(self, span: Span, offset: int) -> None:
        """``offset`` turns a position into a row."""
        tokens, top = span.sequence.tokens, span.sequence.score_top
        for position in span.scored:
            self._records += _PICK.pack(offset + position, tokens[position + 1], top, 0, 0, NO_MASK, 0, 0, 1, 0, 0)
            self.count += 1

    def sample(self, sequence: Sequence, row: int, length: int, draft: "array[int]") -> None:
        """For the token after so many, whose logits are in this row, and for the token after each drafted one."""
        edits, sampling, feeds, mask_row = sequence.edits, sequence.sampling, self._feeds, NO_MASK
        assert sampling
        was_steady, (top, top_k, temperature, top_p, min_p) = length <= sequence.steady_until, sampling.settings
        to_keep = feeds.add(sequence, length, self.count) if feeds else None
        sequence.last_pick, start = self.count, sampling.noise_hash
        if not edits:
            sequence.steady_until = FOREVER
        elif to_keep is None:
            sequence.steady_until = 0
        if sequence.steady_until and not (was_steady or sampling.is_masked):
            pick = _PICK.pack(0, SAMPLE, top, 0, 0, NO_MASK, top_k, temperature, top_p, min_p, 0)
            sequence.template = Template(pick, feeds.template(sequence) if feeds else ONLY_TOKEN, start)
        for ahead in range(1 + len(draft)):
            if sampling.is_masked and (sampling.constraint or not ahead):
                mask_row = self._add_mask(sequence, ahead)
            first, count, rows = self._edit_count, 0, to_keep
            if edits and rows is None:
                rows = edits.rows(sequence.tokens, draft[:ahead], sequence.prompt_length)
            if rows:
                self._edits.append(rows)
                self._edit_count += (count := len(rows) // EDIT.itemsize)
            draw = noise(start, length + ahead) if start else 0
            self._records += _PICK.pack(
                row + ahead, SAMPLE, top, first, count, mask_row, top_k, temperature, top_p, min_p, draw
            )
            self.count += 1
        if edits and sampling.constraint:
            edits.drop_lookahead()

    def guess(self, sequence: Sequence, row: int, draft: "array[int]") -> None:
        """For a draft model's token after the draft, with its logprob. It has the edits and noise of the real pick."""
        edits, sampling, first = sequence.edits, sequence.sampling, self._edit_count
        assert sampling
        mask_row = self._add_mask(sequence, len(draft)) if sampling.is_masked else NO_MASK
        if edits and (rows := edits.rows(sequence.tokens, draft, sequence.prompt_length)):
            self._edits.append(rows)
            self._edit_count += len(rows) // EDIT.itemsize
        draw = noise(sampling.noise_hash, len(sequence.tokens) + len(draft)) if sampling.noise_hash else 0
        count = self._edit_count - first
        self._records += _PICK.pack(row, SAMPLE, 0, first, count, mask_row, *sampling.settings[1:], draw)
        self.count += 1

    def _add_mask(self, sequence: Sequence, ahead: int) -> int:
        mask = sequence.edits.mask(sequence.tokens, sequence.prompt_length, ahead) if sequence.edits else None
        if mask is None:
            return NO_MASK
        self._masks += mask.data
        self._mask_count += 1
        return self._mask_count - 1

    def arrays(self) -> tuple[Array, Array, Array]:
        return (
            np.frombuffer(self._records, PICK),
            np.frombuffer(bytearray().join(self._edits), EDIT) if self._edits else NO_EDITS,
            np.frombuffer(self._masks, np.int32).reshape(self._mask_count, -1) if self._masks else NO_MASKS,
        )


def assemble(batch: Batch, state: StateManager, prompt_tokens: int, began: float, picks: Picks | None = None) -> Plan:
    """A span's picks are those that score, then those that sample. A draft model's step brings its own ``picks``."""
    tokens, positions, starts, first_picks = array("i"), array("i"), array("i", [0]), [0]
    picks, spans, feeds = picks or Picks(batch.feeds), list(batch.spans.values()), batch.feeds
    if steady := _steady_spans(batch) if len(spans) >= FEWEST else []:
        sequences = [span[0] for span in steady]
        if spans[: len(steady)] != steady:
            first = set(sequences)
            spans = steady + [span for span in spans if span[0] not in first]
        picks.begin_with(rows := steady_rows(sequences, bool(feeds)))
        tokens.frombytes(rows.tokens)
        positions.frombytes(rows.positions)
        starts = array("i", first_picks := list(range(len(steady) + 1)))
    row = len(steady)
    for span in spans[len(steady) :]:
        sequence, start, stop, draft = span
        known = len(sequence.tokens)
        if stop - start == 1 and not draft:
            tokens.append(sequence.tokens[start] if start < known else 0)
            positions.append(start)
        else:
            tokens += sequence.tokens[start:stop] + draft
            positions.extend(range(start, stop + len(draft)))
        if start < sequence.prompt_length and len(sequence.scores):
            picks.score(span, row - start)
        if stop >= known and sequence.sampling:
            picks.sample(sequence, row + stop - start - 1, stop, draft)
        starts.append(row := len(tokens))
        first_picks.append(picks.count)
    state_in, state_out = array("i"), array("i")
    if state.recurrent:
        for sequence, start, stop, draft in spans:
            source, targets = state.recurrent.route(sequence, start, stop + len(draft))
            state_in.append(source)
            state_out.extend(targets)
    slots, tables = _slots_and_tables(spans, state, positions, starts)
    arrays = (
        np.frombuffer(tokens, np.int32),
        np.frombuffer(positions, np.int32),
        slots,
        np.frombuffer(starts, np.int32),
        tables,
        np.array(batch.copies, np.int32) if batch.copies else NO_COPIES,
        *picks.arrays(),
        np.frombuffer(state_in, np.int32) if state_in else _NO_STATES,
        np.frombuffer(state_out, np.int32) if state_out else _NO_STATES,
    )
    fed = feeds.take() if feeds else None
    step = FedStep(*arrays, feeds=fed[0], counts=fed[1]) if fed and len(fed[0]) else Step(*arrays)
    return Plan(step, spans, first_picks, len(steady), batch.spans, prompt_tokens, began)


def _steady_spans(batch: Batch) -> list[Span]:
    """Those whose picks follow from their templates."""
    return [
        span
        for sequence, span in batch.spans.items()
        if sequence.planned < sequence.steady_until and sequence.template and not span.draft
        if batch.feeds or sequence.edits is None
    ]


def _slots_and_tables(
    spans: list[Span], state: StateManager, positions: "array[int]", starts: "array[int]"
) -> tuple[Array, Array]:
    groups = len(state.groups)
    rows = [own[span[0]] for _, _, own in state.groups for span in spans]
    width = max(map(len, rows), default=0)
    padded = bytearray().join([pages.tobytes().ljust(4 * width, b"\0") for pages in rows])  # with the null page
    tables: Array = np.ndarray((groups, len(spans), width), np.int32, padded)
    if len(positions) >= _MANY_SLOTS:
        owners, places = np.repeat(np.arange(len(spans)), np.diff(starts)), np.frombuffer(positions, np.int32)
        return tables.reshape(groups, -1).take(owners * width + places // PAGE, 1) * PAGE + places % PAGE, tables
    slots = array("i")
    for (_, start, stop, draft), pages in zip(spans * groups, rows, strict=True):
        slots.extend([pages[it // PAGE] * PAGE + it % PAGE for it in range(start, stop + len(draft))])
    return np.ndarray((groups, len(positions)), np.int32, slots), tables
