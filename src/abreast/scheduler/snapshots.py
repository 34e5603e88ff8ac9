"""Where in a prompt to keep a snapshot of recurrent state. A later prompt can resume only at one of these.

Snapshots lie at the ends of pages, since the layers that attend must resume at the same place.
"""

import numpy as np

from abreast.core.step import PAGE, Array
from abreast.scheduler.sequence import Sequence, common_length

_LONGEST_HEADER = 64
"""The tokens that a template may put between the last message and the reply."""
_DROPPED = 8
"""Of those, the most that the next prompt may lack even if a marker such as ``<think>`` is among them."""
_GRID_START, _GRID_RATIO = 64, 4


def page_start(position: int) -> int:
    return position // PAGE * PAGE


def in_prompt(sequence: Sequence, markers: Array, pages_hit: int) -> list[int]:
    """The most useful first. ``markers`` are the special tokens, by which a chat template parts its messages.

    1. Throughout the reply's header. A chat's next prompt parts from this one somewhere in it, if its template drops
       the reasoning.
    2. Where its pages part from those in the prefix cache, since more prompts are likely to part there.
    3. At the end of the first message, which other chats share if it is a system prompt.
    4. On a grid that widens from the end. A prompt that differs in its last n tokens computes at most about 4n.
    """
    length = sequence.prompt_length
    ends = np.flatnonzero(np.isin(sequence.tokens[:length], markers)) + 1
    header = int(ends[-1]) if len(ends) and length - ends[-1] <= _LONGEST_HEADER else length - 2 * PAGE
    positions = [*range(page_start(min(header, length - 1)), length, PAGE), length - _DROPPED, pages_hit]
    positions += ends[ends >= PAGE][:1].tolist()
    distance = _GRID_START
    while distance < length:
        positions.append(length - distance)
        distance *= _GRID_RATIO
    return list(dict.fromkeys(page_start(position) for position in positions if position >= PAGE))


def at_branch(sequence: Sequence, other: Sequence) -> int:
    """The last place in one sequence at which another could resume."""
    shared = page_start(common_length(sequence.tokens, other.tokens)) if sequence.adapter == other.adapter else 0
    # Scores come from the prefix cache too, but a page's first one needs the logits of the token before it.
    return shared if shared <= other.reusable else max(0, shared - PAGE)
