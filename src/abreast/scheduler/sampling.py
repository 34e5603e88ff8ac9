"""What the sampler needs for a sequence's next token. It follows from the tokens alone, so it can be replayed."""

import hashlib
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from abreast.api.sampling_params import SamplingParams
from abreast.core.step import NO_LOGPROBS, Array


class Branch(Protocol):
    def take(self, token: int) -> Array | None:
        """The mask after one more allowed token. None if the reply ends there, or if the mask would take too long."""


class Constraint(Protocol):
    def mask(self, reply: "array[int]") -> Array:
        """A bit for each token that may come next."""

    def branch(self) -> Branch | None:
        """A copy at the reply of the last ``mask``, for drafted tokens. None if it is too slow for them."""


@dataclass(frozen=True)
class Sampling:
    params: SamplingParams
    """With ``logprobs`` as a plain count."""
    seed: int
    choice: int
    endings: Collection[int]
    """The tokens that would end the reply, which ``min_tokens`` bans."""
    bad_words: Sequence["array[int]"]
    sampleable: int
    constraint: Constraint | None = None
    owner_chooses: bool = False
    """The sequence's owner picks the next token from the top ones, and the sequence waits for that."""

    @cached_property
    def settings(self) -> tuple[int, int, float, float, float]:
        """These fields of a pick: top, top_k, temperature, top_p and min_p."""
        params = self.params
        top = NO_LOGPROBS if params.logprobs is None else params.logprobs
        if params.temperature == 0 or params.top_k == 1:
            return top, 0, 0.0, 1.0, 0.0
        top_k = params.top_k if 0 < params.top_k < self.sampleable else 0
        return top, top_k, params.temperature, max(params.top_p, 1e-30), params.min_p

    @cached_property
    def noise_hash(self) -> hashlib.blake2b | None:
        """For ``noise``. None if it is greedy."""
        return hashlib.blake2b(f"{self.seed:x} {self.choice} ".encode(), digest_size=8) if self.settings[2] else None

    @cached_property
    def is_masked(self) -> bool:
        return self.constraint is not None or self.params.allowed_token_ids is not None

    @property
    def has_penalties(self) -> bool:
        return self.params.repetition_penalty != 1 or bool(
            self.params.presence_penalty or self.params.frequency_penalty
        )

    @property
    def is_plain(self) -> bool:
        """Its logits are sampled as they are, with no edit and no mask."""
        params = self.params
        return not (self.is_masked or self.has_penalties or params.logit_bias or params.min_tokens or self.bad_words)

    def penalized(self, length: int, prompt_length: int) -> int:
        """How many of a sequence's last tokens its penalties count."""
        if self.params.repetition_penalty != 1:
            return length
        return length - prompt_length if self.has_penalties else 0


def noise(start: hashlib.blake2b, position: int) -> float:
    """In [0, 1), from a hash of the seed, the choice and the position."""
    (whole := start.copy()).update(b"%d" % position)
    return (int.from_bytes(whole.digest(), "little") >> 11) / 2**53


def noises(starts: Iterable[hashlib.blake2b | None], positions: Iterable[int]) -> Array:
    """As ``noise``, for many at once. Those that are greedy get 0."""
    digests = []
    for start, position in zip(starts, positions, strict=True):
        if start:
            (whole := start.copy()).update(b"%d" % position)
        digests.append(whole.digest() if start else bytes(8))
    drawn: Array = (np.frombuffer(b"".join(digests), "<u8") >> np.uint64(11)) / 2**53
    return drawn
