"""A draft model's part of the memory plan. Its limits follow from those of the model that it drafts for."""

from typing import NamedTuple

from abreast.backends.base import Limits, LocalExecutor
from abreast.core.sizes import ceil_div
from abreast.core.step import PAGE
from abreast.options.speculation import Speculation
from abreast.scheduler.draft import MOST_ROWS, MOST_SEQUENCES
from abreast.scheduler.state import least_pages

_STEP_TOKENS = 128
"""It catches up with a prompt in steps of this size, one before each of the model's."""
_CONTEXTS, _LEAST_TOKENS = 2, 16384
"""Its KV cache holds the larger of these, but no more than the model's does."""
_WINDOWS = 4
_MOST_STATES = 16


class DraftPlan(NamedTuple):
    limits: Limits
    size: int
    """Its weights, KV cache, recurrent state and scratch."""


def plan_draft(draft: LocalExecutor, settings: Speculation, target: Limits) -> DraftPlan:
    program, footprint = draft.program, draft.footprint
    context = min(target.context, program.context, settings.max_model_len or target.context)
    sequences, length = min(target.sequences, MOST_SEQUENCES), min(settings.num_speculative_tokens, MOST_ROWS)
    most = min(max(target.pages) - 1, ceil_div(max(_CONTEXTS * context, _LEAST_TOKENS), PAGE))
    pages = []
    for window in program.windows:
        least = least_pages(window, context, _STEP_TOKENS + length)
        pages.append(1 + max(least, min(most, _WINDOWS * least) if window and window < context else most))
    states = min(3 + sequences * (1 + length), _MOST_STATES) if program.recurrent else 1
    limits = Limits(_STEP_TOKENS, sequences, context, tuple(pages), sequences=sequences, states=states)
    cache = sum(count * size for count, size in zip(pages, footprint.pages, strict=True))
    return DraftPlan(limits, footprint.weights + cache + states * program.state_bytes + footprint.scratch(limits))
