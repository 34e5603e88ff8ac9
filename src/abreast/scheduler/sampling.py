"""What the sampler needs for a sequence's next token. It follows from the tokens alone, so it can be replayed."""

import hashlib
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from abreast.api.sampling_params import SamplingParams
from abreast.core.step import Array


class Constraint(Protocol):
    def mask(self, reply: "array[int]") -> Array:
        """A bit for each token that may come next."""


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

    def settings(self, position: int) -> tuple[int, float, float, float, float]:
        """The last fields of a pick: top_k, temperature, top_p, min_p and noise."""
        params = self.params
        if params.temperature == 0 or params.top_k == 1:
            return 0, 0.0, 1.0, 0.0, 0.0
        digest = hashlib.blake2b(f"{self.seed:x} {self.choice} {position}".encode(), digest_size=8).digest()
        noise = (int.from_bytes(digest, "little") >> 11) / 2**53
        top_k = params.top_k if 0 < params.top_k < self.sampleable else 0
        return top_k, params.temperature, max(params.top_p, 1e-30), params.min_p, noise

    @property
    def has_penalties(self) -> bool:
        return self.params.repetition_penalty != 1 or bool(
            self.params.presence_penalty or self.params.frequency_penalty
        )

    @property
    def is_plain(self) -> bool:
        """Its logits are sampled as they are, with no edit and no mask."""
        params = self.params
        masked = self.constraint is not None or params.allowed_token_ids is not None
        return not (masked or self.has_penalties or params.logit_bias or params.min_tokens or self.bad_words)

    def penalized(self, length: int, prompt_length: int) -> int:
        """How many of a sequence's last tokens its penalties count."""
        if self.params.repetition_penalty != 1:
            return length
        return length - prompt_length if self.has_penalties else 0
