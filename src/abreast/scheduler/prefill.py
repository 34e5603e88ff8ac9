"""Who gets a step's tokens. Decoding comes first. Of the rest, half goes to the oldest prompt, so that none starves,
and half to the other flow with the least to prefill, so that a short request waits for no long one.

Equal shares for all would finish every prompt of a burst as late as the last.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from operator import attrgetter

from abreast.scheduler.batch import Batch
from abreast.scheduler.sequence import Flow, Sequence
from abreast.scheduler.waiting import Waiting

BY_RANK = attrgetter("rank")
_MOST_TRIES = 8
"""Of flows that find no room in one step. Thousands may wait."""


def interleaved(decodes: list[Sequence]) -> list[Sequence]:
    """For a step that cannot take all: one of each flow, then another of each. Who was left out longest is first."""
    taken: Counter[Flow] = Counter()
    keys = {}
    for sequence in sorted(decodes, key=BY_RANK):
        keys[sequence] = sequence.flow.priority, taken[sequence.flow], sequence.last_step
        taken[sequence.flow] += 1
    return sorted(keys, key=keys.__getitem__)


class PrefillShares:
    """For one step. ``admit`` starts a waiting sequence if it can.

    ``take`` gives a running one up to so many more tokens, and says whether it could use still more.
    """

    def __init__(
        self,
        batch: Batch,
        prefills: list[Sequence],
        running: Collection[Sequence],
        waiting: Waiting,
        admit: Callable[[Sequence], bool],
        take: Callable[[Sequence, int], bool],
    ) -> None:
        self._batch, self._running, self._waiting = batch, running, waiting
        self._admit, self._take = admit, take
        self._prefills = sorted(prefills, key=BY_RANK)
        """The running ones that can use more of this step."""
        self._blocked: set[Flow] = set()
        """Their next sequence could not start."""
        self._served: set[Flow] = set()

    def share(self, tokens: int) -> None:
        floor = max(0, self._batch.tokens - tokens)
        self._oldest_first(floor + (self._batch.tokens - floor) // 2)
        self._shortest_first(floor)
        self._oldest_first(floor)

    def _oldest_first(self, floor: int) -> None:
        """Until the batch has only ``floor`` tokens left."""
        while self._batch.tokens > floor:
            queue = self._waiting.oldest() if self._batch.may_admit and not self._blocked else None
            if queue and (not self._prefills or queue.rank < self._prefills[0].rank):
                if self._start(queue.head, floor):
                    self._served.add(queue.flow)
            elif self._prefills:
                self._served.add(self._prefills[0].flow)
                self._give(self._prefills[0], floor)
            else:
                return

    def _shortest_first(self, floor: int) -> None:
        """Among the flows of the most urgent priority that ``_oldest_first`` has not served."""
        queues = self._waiting.queues if self._batch.may_admit else {}
        backlogs = {flow: queue.backlog for flow, queue in queues.items()}
        for sequence in self._prefills:
            backlogs[sequence.flow] = backlogs.get(sequence.flow, 0) + len(sequence.tokens) - sequence.planned
        urgent = min((flow.priority for flow in backlogs), default=math.inf)
        started = {sequence.flow for sequence in self._running} if len(backlogs) > 1 else set()
        for flow in sorted(backlogs, key=backlogs.__getitem__):
            if self._batch.tokens <= floor:
                return
            while flow.priority == urgent and flow not in self._served and self._batch.tokens > floor:
                if prefill := next((each for each in self._prefills if each.flow is flow), None):
                    self._give(prefill, floor)
                elif not (flow in queues and self._may_try(flow, started) and self._start(queues[flow].head, floor)):
                    break

    def _may_try(self, flow: Flow, started: set[Flow]) -> bool:
        """Once two flows have found no room, the tries that are left go to flows that have nothing running."""
        if flow in self._blocked or len(self._blocked) >= _MOST_TRIES:
            return False
        return len(self._blocked) < 2 or flow not in started

    def _start(self, sequence: Sequence, floor: int) -> bool:
        """Its pages are reserved at once, before another is admitted."""
        if not (self._batch.may_admit and self._admit(sequence)):
            self._blocked.add(sequence.flow)
            return False
        self._prefills = sorted([*(each for each in self._prefills if each is not sequence), sequence], key=BY_RANK)
        self._give(sequence, floor)
        return True

    def _give(self, sequence: Sequence, floor: int) -> None:
        if not self._take(sequence, self._batch.tokens - floor):
            self._prefills.remove(sequence)
