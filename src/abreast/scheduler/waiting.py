"""The sequences that wait to start: one queue for each flow, and the flows in the order of their tickets."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from abreast.scheduler.sequence import Flow, Rank, Sequence


@dataclass(eq=False)
class Queue:
    """Of one flow. It is never empty."""

    flow: Flow
    ticket: Rank
    """For its next sequence that has none yet."""
    rank: Rank
    """Of its first sequence."""
    sequences: OrderedDict[Sequence, int] = field(default_factory=OrderedDict)
    """With the tokens that each is expected to compute."""
    backlog: int = 0
    """The sum of those."""

    @property
    def head(self) -> Sequence:
        return next(iter(self.sequences))


class Waiting:
    """A flow draws a new ticket whenever one of its sequences starts or ends, so flows take turns by sequence."""

    def __init__(self) -> None:
        self._levels: dict[int, dict[Flow, Queue]] = {}
        self._priorities: list[int] = []
        self._tickets = itertools.count()
        self._queue_of: dict[Sequence, Queue] = {}

    def __len__(self) -> int:
        return len(self._queue_of)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._queue_of)

    @property
    def queues(self) -> dict[Flow, Queue]:
        """Of the most urgent priority. No other sequence starts while one of these waits."""
        return self._levels[self._priorities[0]] if self._priorities else {}

    def oldest(self) -> Queue | None:
        return min(self.queues.values(), key=attrgetter("rank"), default=None)

    def add(self, sequence: Sequence, tokens: int, first: bool) -> None:
        self.discard(sequence)
        flow = sequence.flow
        if flow.priority not in self._levels:
            bisect.insort(self._priorities, flow.priority)
        level = self._levels.setdefault(flow.priority, {})
        if flow not in level:
            ticket = flow.priority, next(self._tickets)
            level[flow] = Queue(flow, ticket, ticket)
        queue = self._queue_of[sequence] = level[flow]
        queue.sequences[sequence] = tokens
        queue.sequences.move_to_end(sequence, last=not first)
        queue.backlog += tokens
        queue.rank = queue.head.rank or queue.ticket

    def start(self, sequence: Sequence) -> None:
        """Takes the head of a queue. It keeps its rank for good, through any preemption."""
        sequence.rank = self._queue_of[sequence].rank
        self.discard(sequence)
        self.renew_ticket(sequence.flow)

    def renew_ticket(self, flow: Flow) -> None:
        if queue := self._levels.get(flow.priority, {}).get(flow):
            queue.ticket = flow.priority, next(self._tickets)
            queue.rank = queue.head.rank or queue.ticket

    def discard(self, sequence: Sequence) -> None:
        if (queue := self._queue_of.pop(sequence, None)) is None:
            return
        queue.backlog -= queue.sequences.pop(sequence)
        if queue.sequences:
            queue.rank = queue.head.rank or queue.ticket
            return
        priority = queue.flow.priority
        del self._levels[priority][queue.flow]
        if not self._levels[priority]:
            del self._levels[priority], self._priorities[bisect.bisect_left(self._priorities, priority)]
