"""A sequence is two counters: the tokens known, and the tokens computed. Steps close the gap between them."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from abreast.core.feed import NONE
from abreast.core.step import PAGE, record_type
from abreast.scheduler.edits import Edits
from abreast.scheduler.sampling import Sampling

Rank = tuple[int, ...]
"""A priority and a ticket. The lowest is called the oldest."""
FOREVER = 1 << 29
"""A position that no sequence reaches."""


@dataclass(frozen=True, eq=False)
class Flow:
    """As in fair queuing, what gets one share of the engine: the prompts and choices of one call or HTTP request."""

    priority: int = 0
    """A lower one is more urgent."""
    streams: bool = False
    """Its tokens are read as they come, so steps are kept short while it decodes."""


DEFAULT_FLOW = Flow()


class AdapterId(Protocol):
    """A LoRA adapter, as far as the scheduler knows it."""

    @property
    def digest(self) -> bytes: ...


class Template(NamedTuple):
    """What stays the same in a sequence's picks: a PICK and a FEED, and the hash that its noise is drawn from."""

    pick: bytes
    feed: bytes
    noise: hashlib.blake2b | None


class Sequence:
    def __init__(self, prompt: Iterable[int], sampling: Sampling | None, score_top: int | None = None) -> None:
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.computed = 0
        self.planned = 0
        """What will be computed once the steps in flight are committed, if their drafts are right."""
        self.writable = 0
        """Up to this position it is known to have pages of its own, so a token there needs nothing reserved."""
        self.steady_until = 0
        """Its tokens before this position need no edits sent: it has none, or the device keeps them."""
        self.template: Template | None = None
        """Of its picks until then, unless each needs a mask."""
        self.last_pick = NONE
        """Of the last step in which it sampled."""
        self.sampling = sampling
        """None for a sequence that is only scored."""
        self.edits = Edits(sampling) if sampling and not sampling.is_plain else None
        self.only_tokens = bool(sampling and sampling.params.logprobs is None and not sampling.owner_chooses)
        """A sampled token is appended, and nothing else of its record is wanted."""
        self.flow = DEFAULT_FLOW
        self.adapter: AdapterId | None = None
        """Set before it is added."""
        self.rank: Rank = ()
        """Given when it first runs."""
        self.last_step = 0
        self.score_top = score_top or 0
        self.scores = np.zeros(0 if score_top is None else self.prompt_length, record_type(self.score_top))
        """If the prompt is scored, a record for each of its tokens. The first stays blank."""
        self.scored = min(1, len(self.scores))
        self.score_from = 0
        """Records before this one are not wanted, and may stay blank."""
        self.cached: int | None = None
        """The tokens that the prefix cache gave on first admission."""
        self.forks: list[tuple[Sequence, int]] = []
        """Sequences that wait to share this many tokens with this one."""
        self.width = 1
        """What it counts for against ``max_num_seqs``: more than one keeps room for forks that are to come."""
        self.draft_limit = 0
        """The length up to which tokens may be drafted for it, or be fed forward."""
        self.proposer_state: Any = None
        self.owner: Any = None
        """Its request, while it is in a scheduler."""
        self._names: list[bytes] = []

    def skip_scores(self, count: int) -> None:
        self.scored = self.score_from = count

    def sibling(self, last: int) -> "Sequence":
        """A copy with another last token."""
        other = Sequence(self.tokens, self.sampling)
        other.tokens[-1], other.prompt_length, other.owner = last, self.prompt_length, self.owner
        other.adapter, other._names = self.adapter, self._names[: (len(self.tokens) - 1) // PAGE]
        return other

    def truncate(self, length: int) -> None:
        del self.tokens[length:], self._names[length // PAGE :]

    @property
    def reusable(self) -> int:
        """The tokens that may come from another's pages: all before the first whose logits are needed."""
        return self.scored - 1 if self.scored < len(self.scores) else len(self.tokens) - 1

    def page_name(self, index: int) -> bytes:
        """A digest of the adapter, and of every token up to the end of a full page. It can stand for them."""
        while len(self._names) <= index:
            start = len(self._names) * PAGE
            parent = self._names[-1] if self._names else self.adapter.digest if self.adapter else b""
            self._names.append(hashlib.sha256(parent + self.tokens[start : start + PAGE].tobytes()).digest())
        return self._names[index]

    def page_names(self, start: int, stop: int) -> Iterator[bytes]:
        """Of the pages that become full as these positions are computed."""
        return map(self.page_name, range(start // PAGE, stop // PAGE))


def common_length(one: "array[int] | list[int]", other: "array[int] | list[int]") -> int:
    count = min(len(one), len(other))
    differ = np.flatnonzero(np.asarray(one[:count]) != np.asarray(other[:count]))
    return int(differ[0]) if len(differ) else count
