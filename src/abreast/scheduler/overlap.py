"""What the next step may hold while others are in flight.

A pipeline gets steps of about equal size, each with other sequences, or with later chunks of the same prompts. A device
that feeds its tokens forward gets every sequence in every step, but for those whose token the host must see first.
"""

from collections.abc import Collection
from operator import attrgetter

from abreast.core.feed import Feeding
from abreast.core.sizes import ceil_div
from abreast.scheduler.batch import Plan
from abreast.scheduler.feeds import Feeds
from abreast.scheduler.sequence import Sequence
from abreast.scheduler.waiting import Waiting

_BY_LAST_STEP = attrgetter("flow.priority", "last_step")
_LEAST_CHUNK = 64
"""Prompts are not divided among the steps in flight any finer, since each step reads all the weights."""
_FED_FOR_EACH_LEFT_OUT = 4
"""A sequence whose token the host must see first misses every second step. With no more than so many others for each,
that costs more than planning ahead gains."""


class Overlap:
    """For an executor that takes ``depth`` steps at once."""

    def __init__(self, depth: int = 1, feeding: Feeding | None = None) -> None:
        self.depth, self._parts = depth, 1 if feeding else depth
        self.feeds = Feeds(feeding) if feeding else None
        self.plans: list[Plan] = []
        """Those in flight, oldest first."""

    def ready(self, running: Collection[Sequence], feeds: Feeds | None) -> tuple[list[Sequence], list[Sequence]] | None:
        """Those with several tokens to compute, and those with one. None if the step in flight had better end first.

        Forks start only while their parent is in no step.
        """
        prefills, decodes, left_out = [], [], 0
        feeds = feeds if len(self.plans) == 1 else None  # the device has only the last step's tokens
        for each in running:
            planned = each.planned
            if planned > each.computed and (self.depth == 1 or (each.forks and _holds_up_a_fork(each))):
                continue
            if (left := len(each.tokens) - planned) == 1:
                decodes.append(each)
            elif left > 1:
                prefills.append(each)
            elif (feeds and left == 0 and each.computed < planned < each.draft_limit) and (
                planned < each.steady_until or each.edits is None or feeds.can_keep(each, planned + 1)
            ):
                decodes.append(each)
            elif each.computed < planned != each.draft_limit and each.sampling:  # at that limit it ends anyway
                left_out += 1
        if self.feeds and left_out and left_out * _FED_FOR_EACH_LEFT_OUT >= len(decodes):
            return None
        return prefills, self._share_of(decodes) if self._parts > 1 else decodes

    def _share_of(self, decodes: list[Sequence]) -> list[Sequence]:
        """One step's part of all that decode. The rest are next."""
        in_flight = sum(stop - start == 1 for plan in self.plans for _, start, stop, _ in plan.live.values())
        share = ceil_div(len(decodes) + in_flight, self._parts)
        return decodes if len(decodes) <= share else sorted(decodes, key=_BY_LAST_STEP)[:share]

    def prompt_tokens(self, most: int, prefills: list[Sequence], waiting: Waiting) -> int:
        """One step's part of all the tokens of prompts."""
        if self._parts == 1:
            return most
        tokens = sum(len(each.tokens) - each.planned for each in prefills)
        tokens += sum(queue.backlog for queue in waiting.queues.values())
        tokens += sum(plan.prompt_tokens for plan in self.plans)
        return min(most, max(_LEAST_CHUNK, ceil_div(tokens, self._parts)))

    def void(self, sequence: Sequence) -> None:
        """The steps in flight will run its spans, but their results are dropped."""
        sequence.planned, sequence.steady_until, sequence.template = sequence.computed, 0, None
        for plan in self.plans:
            plan.live.pop(sequence, None)
        if self.feeds:
            self.feeds.release(sequence)


def _holds_up_a_fork(parent: Sequence) -> bool:
    return any(shared <= parent.planned for _, shared in parent.forks)
