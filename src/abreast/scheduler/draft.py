"""One sequence's draft, while a proposer makes it."""

from array import array

from abreast.scheduler.sequence import Sequence

MOST_SEQUENCES = 16
"""A step of more is bound by arithmetic, and a guess could at best break even."""
MOST_ROWS = 32
"""That drafts add to one step."""


class Draft:
    __slots__ = ("chance", "expected", "lookahead", "room", "sequence", "tokens")

    def __init__(self, sequence: Sequence, most: int) -> None:
        self.sequence, self.tokens = sequence, array("i")
        self.room = max(0, min(sequence.draft_limit - len(sequence.tokens), most))
        """For further tokens."""
        self.chance = 1.0
        """That all of it is right."""
        self.expected = 0.0
        """How many of its tokens will be right, on average."""
        edits = sequence.edits
        self.lookahead = edits.lookahead(sequence.tokens, sequence.prompt_length) if edits and self.room else None

    @property
    def forced(self) -> int | None:
        """The next token, if a grammar or a thinking budget allows no other."""
        return self.lookahead.forced if self.lookahead else None

    def add(self, token: int, chance: float) -> bool:
        """False for a token that is not allowed, and for one that ends the reply, whose row would be of no use."""
        sampling = self.sequence.sampling
        if (sampling and token in sampling.endings) or (self.lookahead and not self.lookahead.take(token)):
            return False
        self.tokens.append(token)
        self.room, self.chance = self.room - 1, self.chance * chance
        self.expected += self.chance
        return True
