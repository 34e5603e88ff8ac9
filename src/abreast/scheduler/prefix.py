"""The prefix cache: full pages are named by their tokens, and found again by any sequence that begins alike."""

from collections.abc import Container, Iterator

from abreast.core.step import PAGE
from abreast.scheduler.pages import PagePool
from abreast.scheduler.sequence import Sequence

_MOST_TOP = 5
"""A page keeps its tokens' scores if they list at most this many top tokens. The memory plan allows for that."""


def publish(pool: PagePool, sequence: Sequence, start: int) -> None:
    """Names the pages that have filled since position ``start``."""
    for index in range(start // PAGE, sequence.computed // PAGE):
        name, end = sequence.page_name(index), (index + 1) * PAGE
        pool.name(sequence.pages[index], name)
        complete = sequence.score_from <= max(1, end - PAGE) and end <= sequence.scored
        if complete and sequence.score_top <= _MOST_TOP and (page := pool.find(name)):
            pool.scores[page] = sequence.scores[end - PAGE : end].copy()


def lookup(pool: PagePool, sequence: Sequence) -> list[int]:
    """The cached pages that the sequence can begin with. Scores that they keep are copied into it."""
    pages: list[int] = []
    while (len(pages) + 1) * PAGE <= len(sequence.tokens) and (page := pool.find(sequence.page_name(len(pages)))):
        pages.append(page)
        end, kept = len(pages) * PAGE, pool.scores.get(page)
        if end - PAGE <= sequence.scored < end <= len(sequence.scores):
            if kept is None or kept.dtype != sequence.scores.dtype:
                break
            sequence.scores[end - PAGE : end], sequence.scored = kept, end
    return pages[: sequence.reusable // PAGE]


def filling(sequence: Sequence, start: int, stop: int) -> Iterator[bytes]:
    """The names of the pages that computing these positions will fill."""
    return map(sequence.page_name, range(start // PAGE, stop // PAGE))


def awaits(pool: PagePool, sequence: Sequence, coming: Container[bytes]) -> bool:
    """Whether the first page that the cache lacks of it is about to be there."""
    names = filling(sequence, 0, len(sequence.tokens) - 1)
    return next((name for name in names if pool.find(name) is None), None) in coming
