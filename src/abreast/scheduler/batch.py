"""From the spans that the scheduler chose to a step's flat arrays."""

from array import array
from typing import NamedTuple

import numpy as np

from abreast.core.step import EDIT, NO_LOGPROBS, NO_MASK, NULL_PAGE, PAGE, PICK, SAMPLE, Array, Step
from abreast.scheduler.sequence import Sequence
from abreast.scheduler.state import Copies, Group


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


def assemble(spans: list[Span], groups: list[Group], copies: Copies) -> Step:
    """A span's picks are those that score, then those that sample."""
    tokens, positions, slots, tables, starts = array("i"), array("i"), array("i"), array("i"), array("i", [0])
    picks: list[tuple[float, ...]] = []
    edits: list[Array] = []
    masks: list[Array] = []
    edit_count = 0
    for span in spans:
        sequence, start, stop, draft = span
        row = len(tokens) - start
        tokens += sequence.tokens[start:stop] + draft
        positions.extend(range(start, stop + len(draft)))
        starts.append(len(tokens))
        for position in span.scored:
            target = sequence.tokens[position + 1]
            picks.append((row + position, target, sequence.score_top, 0, 0, NO_MASK, 0, 0, 1, 0, 0))
        if not (span.samples and (sampling := sequence.sampling)):
            continue
        for ahead in range(1 + len(draft)):
            history = sequence.tokens + draft[:ahead] if ahead else sequence.tokens
            first_edit, mask = edit_count, sampling.mask(history, sequence.prompt_length)
            if (own := sampling.edits(history, sequence.prompt_length)) is not None:
                edits.append(own)
                edit_count += len(own)
            top = NO_LOGPROBS if sampling.params.logprobs is None else sampling.params.logprobs
            mask_row = NO_MASK if mask is None else len(masks)
            if mask is not None:
                masks.append(mask)
            place, settings = row + stop + ahead - 1, sampling.settings(stop + ahead)
            picks.append((place, SAMPLE, top, first_edit, edit_count - first_edit, mask_row, *settings))
    rows = [(span, group.tables[span.sequence]) for group in groups for span in spans]
    width = max([len(pages) for _, pages in rows])
    for (_, start, stop, draft), pages in rows:
        slots.extend([pages[position // PAGE] * PAGE + position % PAGE for position in range(start, stop + len(draft))])
        tables += pages + array("i", [NULL_PAGE]) * (width - len(pages))
    return Step(
        tokens=np.frombuffer(tokens, np.int32),
        positions=np.frombuffer(positions, np.int32),
        slots=np.ndarray((len(groups), len(tokens)), np.int32, slots),
        starts=np.frombuffer(starts, np.int32),
        tables=np.frombuffer(tables, np.int32).reshape(len(groups), len(spans), width),
        copies=np.array(copies, np.int32).reshape(-1, 3),
        picks=np.array(picks, PICK),
        edits=np.concatenate(edits) if edits else np.zeros(0, EDIT),
        masks=np.stack(masks) if masks else np.zeros((0, 0), np.int32),
    )
