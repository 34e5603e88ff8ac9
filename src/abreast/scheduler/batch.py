"""From the spans that the scheduler chose to a step's flat arrays."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from abreast.core.step import EDIT, NO_LOGPROBS, NO_MASK, NULL_PAGE, PAGE, PICK, SAMPLE, Step
from abreast.scheduler.sequence import Sequence
from abreast.scheduler.state import Copies, StateManager

_NO_COPIES, _NO_EDITS, _NO_MASKS = np.zeros((0, 3), np.int32), np.zeros(0, EDIT), np.zeros((0, 0), np.int32)
_NO_STATES = np.zeros(0, np.int32)


class Span(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    stop: int
    draft: "array[int]" = array("i")
    """Guesses at the tokens after ``stop``, which are computed too."""

    @property
    def scored(self) -> range:
        """The positions whose logits score the prompt's next token."""
        sequence = self.sequence
        return range(max(self.start, sequence.scored - 1), min(self.stop, len(sequence.scores) - 1))

    @property
    def samples(self) -> bool:
        return self.stop == len(self.sequence.tokens) and self.sequence.sampling is not None


@dataclass(slots=True)
class Batch:
    """A step while it is planned."""

    tokens: int
    """Of its budget, what is left."""
    edit_bytes: int
    """The same for edits to logits. The last sequence to be given some may overdraw it."""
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
        self.edit_bytes -= sequence.edits.size(len(sequence.tokens), sequence.prompt_length)
        return True


def assemble(spans: list[Span], state: StateManager, copies: Copies) -> tuple[Step, list[int]]:
    """Also gives where each span's picks start, and where the last end. Those that score precede those that sample."""
    first_picks = []
    tokens, positions, slots, tables, starts = array("i"), array("i"), array("i"), array("i"), array("i", [0])
    picks: list[tuple[float, ...]] = []
    edits: list[bytearray] = []
    masks, edit_count, mask_count = bytearray(), 0, 0
    for span in spans:
        sequence, start, stop, draft = span
        row = len(tokens) - start
        first_picks.append(len(picks))
        tokens += sequence.tokens[start:stop] + draft
        positions.extend(range(start, stop + len(draft)))
        starts.append(len(tokens))
        for position in span.scored if len(sequence.scores) else ():
            target = sequence.tokens[position + 1]
            picks.append((row + position, target, sequence.score_top, 0, 0, NO_MASK, 0, 0, 1, 0, 0))
        if not (span.samples and (sampling := sequence.sampling)):
            continue
        top, mask_row = NO_LOGPROBS if sampling.params.logprobs is None else sampling.params.logprobs, NO_MASK
        if sequence.edits and (mask := sequence.edits.mask(sequence.tokens, sequence.prompt_length)) is not None:
            masks += mask.data
            mask_row, mask_count = mask_count, mask_count + 1
        for ahead in range(1 + len(draft)):
            first_edit = edit_count
            if sequence.edits:
                edits.append(sequence.edits.rows(sequence.tokens, draft[:ahead], sequence.prompt_length))
                edit_count += len(edits[-1]) // EDIT.itemsize
            place, settings = row + stop + ahead - 1, sampling.settings(stop + ahead)
            picks.append((place, SAMPLE, top, first_edit, edit_count - first_edit, mask_row, *settings))
    groups, state_in, state_out = state.groups, array("i"), array("i")
    if state.recurrent:
        for sequence, start, stop, draft in spans:
            source, targets = state.recurrent.route(sequence, start, stop + len(draft))
            state_in.append(source)
            state_out.extend(targets)
    rows = [(span, group.tables[span.sequence]) for group in groups for span in spans]
    width = max([len(pages) for _, pages in rows])
    for (_, start, stop, draft), pages in rows:
        slots.extend([pages[position // PAGE] * PAGE + position % PAGE for position in range(start, stop + len(draft))])
        tables += pages + array("i", [NULL_PAGE]) * (width - len(pages))
    step = Step(
        tokens=np.frombuffer(tokens, np.int32),
        positions=np.frombuffer(positions, np.int32),
        slots=np.ndarray((len(groups), len(tokens)), np.int32, slots),
        starts=np.frombuffer(starts, np.int32),
        tables=np.frombuffer(tables, np.int32).reshape(len(groups), len(spans), width),
        copies=np.array(copies, np.int32) if copies else _NO_COPIES,
        picks=np.array(picks, PICK),
        edits=np.frombuffer(bytearray().join(edits), EDIT) if edit_count else _NO_EDITS,
        masks=np.frombuffer(masks, np.int32).reshape(mask_count, -1) if masks else _NO_MASKS,
        state_in=np.frombuffer(state_in, np.int32) if state_in else _NO_STATES,
        state_out=np.frombuffer(state_out, np.int32) if state_out else _NO_STATES,
    )
    return step, [*first_picks, len(picks)]
