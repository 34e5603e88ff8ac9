"""The masks along a draft. A constraint cannot take a token back, so a branch of it follows the drafted ones."""

from array import array

import numpy as np

from abreast.core.step import Array
from abreast.scheduler.sampling import Branch, Constraint


class Lookahead:
    """For one step of one sequence."""

    def __init__(self, constraint: Constraint, reply: "array[int]") -> None:
        self.length, self._constraint = len(reply), constraint
        self.masks: list[Array] = [constraint.mask(reply)]
        """For the token after the reply, and for the one after each drafted token."""
        self._tokens = array("i")
        self._branch: Branch | None = None
        self._ended = False

    @property
    def forced(self) -> int | None:
        """The next token, if only one is allowed."""
        mask = self.masks[-1]
        if np.count_nonzero(mask) != 1:
            return None
        word = int(mask.nonzero()[0][0])
        bits = int(mask[word]) & 0xFFFFFFFF
        return 32 * word + bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def take(self, token: int) -> bool:
        """False if the token is not allowed, or if no mask can be had after it."""
        mask = self.masks[-1]
        if self._ended or token // 32 >= len(mask) or not int(mask[token // 32]) >> token % 32 & 1:
            return False
        branch = self._branch = self._branch or self._constraint.branch()
        if branch is None or (following := branch.take(token)) is None:
            self._ended = True
            return False
        self._tokens.append(token)
        self.masks.append(following)
        return True

    def follow(self, draft: "array[int]") -> int:
        """How many of its tokens have masks. What the proposer has taken already is not taken again."""
        if self._tokens[: len(draft)] != draft[: len(self._tokens)]:
            self.masks, self._tokens, self._branch, self._ended = self.masks[:1], array("i"), None, False
        while len(self._tokens) < len(draft) and self.take(draft[len(self._tokens)]):
            pass
        return min(len(draft), len(self._tokens))
