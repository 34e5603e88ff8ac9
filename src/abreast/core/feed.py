"""What lets a step be planned before the tokens of the step before it are known: the device fills them in."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from abreast.core.step import Array, Step

FEED = np.dtype(
    [
        ("pick", "i4"),  # one that samples
        ("source", "i4"),  # the pick of the step before whose token is this pick's input, or NONE if the step has it
        ("table", "i4"),  # the table on the device that holds this pick's edits, or NONE
        ("first_count", "i4"),  # in FedStep.counts, if the edits that the pick names replace the table's; or NONE
        ("counts", "i4"),  # 1 if the input token is then to be counted in the table
        ("repetition", "f4"),  # which a counted token's edit takes
        ("frequency", "f8"),  # its penalty is frequency * count + presence, rounded to float32 only at the end
        ("presence", "f8"),
    ]
)
"""What the device does for one pick before the step runs. A token that a table lacks gets a new last row."""
NONE = -1


class Feeding(NamedTuple):
    """What an executor that takes a ``FedStep`` keeps from step to step."""

    tables: int
    """Of edits, each for one sequence."""
    rows: int
    """Of each table."""


@dataclass(frozen=True)
class FedStep(Step):
    """A token that has a source is overwritten: with 0, if its source gave no token."""

    feeds: Array = field(kw_only=True)
    counts: Array = field(kw_only=True)
    """For each edit that goes into a table, how often the reply has its token."""

    def check_feeds(self, feeding: Feeding, sources: int) -> None:
        """As ``check``. ``sources`` counts the picks of the step before."""
        feeds, picks = self.feeds, len(self.picks)
        lowest, beyond = (0, NONE, NONE), (picks, sources, feeding.tables)
        indices = feeds.view(np.int32).reshape(len(feeds), -1)[:, :3]
        holds = bool(((indices >= lowest) & (indices < beyond)).all())
        if holds and len(fresh := feeds[feeds["first_count"] != NONE]):
            rows, first = self.picks["edits"][fresh["pick"]], fresh["first_count"]
            holds = bool(((rows <= feeding.rows) & (first >= 0) & (first + rows <= len(self.counts))).all())
        if not holds:
            raise AssertionError("A step's feeds were out of bounds, and it was not run. This is a bug in Abreast.")
