"""Which LoRA adapter each slot is to hold. The running sequences never have more adapters than there are slots."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from abreast.core.step import Array
from abreast.scheduler.batch import Span
from abreast.scheduler.sequence import AdapterId, Sequence
from abreast.weights.adapter import NO_ADAPTER


class SlotTable:
    """An adapter keeps its slot when its sequences have ended, until another needs it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.slots: OrderedDict[AdapterId, int] = OrderedDict()
        """The one that a step had longest ago is first."""

    def assign(self, spans: list[Span], running: Iterable[Sequence]) -> Array | None:
        """Each token's slot, or None if no token has an adapter."""
        adapters = [span.sequence.adapter for span in spans]
        if not any(adapters):
            return None
        for adapter in filter(None, dict.fromkeys(adapters)):
            if adapter not in self.slots:
                self.slots[adapter] = len(self.slots) + 1 if len(self.slots) < self.count else self._evict(running)
            self.slots.move_to_end(adapter)
        slots = np.array([self.slots[adapter] if adapter else NO_ADAPTER for adapter in adapters], np.int32)
        return slots.repeat([stop - start + len(draft) for _, start, stop, draft in spans])

    def _evict(self, running: Iterable[Sequence]) -> int:
        in_use = {sequence.adapter for sequence in running}
        return self.slots.pop(next(adapter for adapter in self.slots if adapter not in in_use))
