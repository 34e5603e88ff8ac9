"""What the sampler needs for a sequence's next token. It follows from the tokens alone, so it can be replayed."""

import hashlib
import math
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from abreast.api.sampling_params import SamplingParams
from abreast.core.sizes import ceil_div
from abreast.core.step import EDIT, Array

_LEAST_REPETITION = 1e-30  # still above 0 in float32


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
    def step_bytes(self) -> int:
        """What its mask and its fixed edits add to each step."""
        edits = len(self.params.logit_bias or ()) + len(self.endings) + len(self.bad_words)
        masked = self.params.allowed_token_ids is not None or self.constraint is not None
        return edits * EDIT.itemsize + (self.sampleable // 8 if masked else 0)

    def mask(self, tokens: "array[int]", prompt_length: int) -> Array | None:
        words = self.constraint.mask(tokens[prompt_length:]) if self.constraint else None
        if self.params.allowed_token_ids is None:
            return words
        bits = np.zeros(32 * ceil_div(self.sampleable, 32), np.bool_)
        bits[self.params.allowed_token_ids] = True
        allowed = np.packbits(bits, bitorder="little").view(np.int32)
        return allowed if words is None else allowed & words

    def edits(self, tokens: "array[int]", prompt_length: int) -> Array | None:
        params, replied = self.params, len(tokens) - prompt_length
        bias = dict(params.logit_bias or {})
        if replied < params.min_tokens:
            bias |= dict.fromkeys(self.endings, -math.inf)
        for word in self.bad_words:
            if len(word) - 1 <= replied and tokens[len(tokens) - len(word) + 1 :] == word[:-1]:
                bias[word[-1]] = -math.inf
        if params.repetition_penalty != 1:
            history = tokens
        else:
            history = tokens[prompt_length if params.presence_penalty or params.frequency_penalty else len(tokens) :]
        if not bias and not history:
            return None

        ids, place = np.unique(np.concatenate((np.array(list(bias), np.int32), history)), return_inverse=True)
        seen = place[len(bias) :]
        counts = np.bincount(seen[max(0, len(seen) - replied) :], minlength=len(ids))
        edits = np.zeros(len(ids), EDIT)
        edits["token"], edits["repetition"] = ids, 1
        edits["bias"][place[: len(bias)]] = list(bias.values())
        edits["repetition"][seen] = max(params.repetition_penalty, _LEAST_REPETITION)
        edits["penalty"] = params.frequency_penalty * counts + np.where(counts > 0, params.presence_penalty, 0)
        real: Array = edits[ids < self.sampleable]
        return real
