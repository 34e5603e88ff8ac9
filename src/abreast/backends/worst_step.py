"""Steps that no request asked for: to test a kernel, a graph or the memory plan."""

from collections.abc import Sequence

import numpy as np

from abreast.backends.base import Limits
from abreast.core.sizes import ceil_div
from abreast.core.step import EDIT, NO_MASK, NULL_PAGE, PAGE, PICK, SAMPLE, Step


def made_up_step(counts: Sequence[int], limits: Limits, own_pages: bool = False, deep: int | None = None) -> Step:
    """Sequences of these many tokens. The first ``head_rows`` rows score token 0.

    All stand at the end of the context; or the first ``deep`` do, and the others at its start. Unless they have
    pages of their own, all are in the null page, and so leave the KV cache as it was.
    """
    width = ceil_div(limits.context, PAGE)
    tables = np.full((len(counts), width), NULL_PAGE, np.int32)
    if own_pages:
        tables[:] = 1 + np.random.default_rng(0).permutation(tables.size).reshape(tables.shape)
    ends = [limits.context if deep is None or index < deep else count for index, count in enumerate(counts)]
    positions = np.concatenate([np.arange(end - n, end, dtype=np.int32) for n, end in zip(counts, ends, strict=True)])
    slots = tables[np.repeat(np.arange(len(counts)), counts), positions // PAGE] * PAGE + positions % PAGE
    picks = np.zeros(min(limits.head_rows, len(positions)), PICK)
    picks["row"], picks["mask"], picks["top_p"] = range(len(picks)), NO_MASK, 1
    starts, nothing = np.cumsum([0, *counts], dtype=np.int32), np.zeros((0, 3), np.int32)
    slots, tables = (np.stack([each] * len(limits.pages)) for each in (slots, tables))
    tokens, states = np.zeros_like(positions), (np.zeros(len(counts), np.int32), np.zeros_like(positions))
    if own_pages and limits.states > len(counts):
        states[1][starts[1:] - 1] = range(1, len(counts) + 1)
    return Step(tokens, positions, slots, starts, tables, nothing, picks, np.zeros(0, EDIT), nothing, *states)


def worst_step(limits: Limits, sampleable: int, all_drawn: bool) -> Step:
    """The most tokens, the longest context, and a full chunk of logits, sampled in the costliest way.

    Attention works through a context in pieces, so one deep token takes what many would, in far less time.
    A sampler that takes a row at a time needs the same memory for one such row as for all.
    """
    whole, rest = divmod(limits.tokens - 1, limits.context)
    counts = [1, *[limits.context] * whole, *([rest] if rest else [])]
    step = made_up_step(counts, limits, deep=1)
    drawn = step.picks if all_drawn else step.picks[:1]
    drawn["target"], drawn["temperature"], drawn["top_p"], drawn["noise"] = SAMPLE, 1, 0.9, 0.5
    step.picks["top"][0] = sampleable
    return step
