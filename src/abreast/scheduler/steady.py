"""The picks of many decoding sequences at once. Each repeats its last, but for its row, its noise and its source."""

from typing import NamedTuple

import numpy as np

from abreast.core.feed import FEED, NONE
from abreast.core.step import PICK
from abreast.scheduler.sampling import noises
from abreast.scheduler.sequence import Sequence

FEWEST = 24
"""For fewer sequences, NumPy's calls cost more than they save."""


class SteadyRows(NamedTuple):
    """The first rows of a step, one for each sequence, as the bytes of its arrays."""

    tokens: bytes
    positions: bytes
    picks: bytearray
    feeds: bytearray


def steady_rows(sequences: list[Sequence], feeds_forward: bool) -> SteadyRows:
    """Each must be within its ``steady_until``, and have a ``template``."""
    positions = np.array([each.planned for each in sequences], np.int32)
    tokens = np.array([each.tokens[-1] for each in sequences], np.int32)
    pick_records, feed_records, hashes = zip(*[each.template for each in sequences], strict=True)
    picks, feeds, rows = bytearray().join(pick_records), bytearray(), np.arange(len(sequences))
    fields = np.frombuffer(picks, PICK)
    fields["row"] = rows
    if any(hashes):
        fields["noise"] = noises(hashes, (positions + 1).tolist())
    if feeds_forward:
        fields = np.frombuffer(feeds := bytearray().join(feed_records), FEED)
        fields["pick"] = rows
        fields["source"] = [each.last_pick if each.computed < each.planned else NONE for each in sequences]
        for row, each in enumerate(sequences):
            each.last_pick = row
    return SteadyRows(tokens.tobytes(), positions.tobytes(), picks, feeds)
