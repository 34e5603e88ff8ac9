"""A sequence's edits to its logits, kept up to date a token at a time, and its mask of allowed tokens.

All of it follows from the tokens alone. So it is dropped when the sequence stops running, and built again on demand.
"""

import bisect
import copy
import math
import struct
import weakref
from array import array
from dataclasses import replace

import numpy as np

from abreast.core.step import EDIT, Array, mask_bytes
from abreast.scheduler.lookahead import Lookahead
from abreast.scheduler.sampling import Sampling

_LEAST_REPETITION = 1e-30  # still above 0 in float32
_ROW, _BIAS, _PENALTIES = struct.Struct("ifff"), struct.Struct("f"), struct.Struct("ff")
_BIAS_AT, _PENALTIES_AT = 4, 8
"""Offsets in an EDIT."""


class _Rules:
    """What the parameters alone decide. The running sequences that have the same ones share it."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling, params = replace(sampling, constraint=None), sampling.params
        bias = {**(params.logit_bias or {}), **{word[0]: -math.inf for word in sampling.bad_words if len(word) == 1}}
        self.biased, self.biases = np.array(list(bias), np.int32), np.array(list(bias.values()), np.float32)
        self.word_ends: dict[bytes, list[int]] = {}
        """By the tokens that begin a bad word, those that would complete one."""
        for word in sampling.bad_words:
            if len(word) > 1:
                self.word_ends.setdefault(word[:-1].tobytes(), []).append(word[-1])
        self.lead_lengths = sorted({len(word) - 1 for word in sampling.bad_words} - {0})
        self.repetition = float(np.float32(max(params.repetition_penalty, _LEAST_REPETITION)))
        self.allowed: Array | None = None
        if params.allowed_token_ids is not None:
            bits = np.zeros(8 * mask_bytes(sampling.sampleable), np.bool_)
            bits[params.allowed_token_ids] = True
            self.allowed = np.packbits(bits, bitorder="little").view(np.int32)


_shared_rules: weakref.WeakValueDictionary[tuple[int, int, int], _Rules] = weakref.WeakValueDictionary()


class _Table:
    """An EDIT for each token that has one, sorted by token, with how often the reply has that token."""

    def __init__(self, rules: _Rules, tokens: "array[int]", prompt_length: int, bans_endings: bool) -> None:
        self._rules, sampling, params = rules, rules.sampling, rules.sampling.params
        self.length, self.bans_endings = len(tokens), bans_endings
        endings = np.array(list(sampling.endings) if self.bans_endings else [], np.int32)
        history = np.array(tokens[len(tokens) - sampling.penalized(len(tokens), prompt_length) :], np.int32)
        ids, places = np.unique(np.concatenate((rules.biased, endings, history)), return_inverse=True)
        biased, banned, seen = np.split(places, [len(rules.biased), len(places) - len(history)])
        counts = np.bincount(seen[max(0, len(seen) - (len(tokens) - prompt_length)) :], minlength=len(ids))
        rows = np.zeros(len(ids), EDIT)
        rows["token"], rows["repetition"] = ids, 1
        rows["bias"][biased], rows["bias"][banned] = rules.biases, -math.inf
        rows["repetition"][seen] = rules.repetition
        rows["penalty"] = params.frequency_penalty * counts + np.where(counts > 0, params.presence_penalty, 0)
        real = np.searchsorted(ids, sampling.sampleable)
        self.rows = bytearray(rows[:real].tobytes())
        self._tokens, self.counts = (array("i", it[:real].astype(np.int32).tobytes()) for it in (ids, counts))

    def copy(self) -> "_Table":
        other = copy.copy(self)
        other.rows, other._tokens, other.counts = self.rows[:], self._tokens[:], self.counts[:]
        return other

    def extend(self, reply: "array[int]") -> None:
        sampling, params = self._rules.sampling, self._rules.sampling.params
        self.length += len(reply)
        for token in reply if sampling.has_penalties else ():
            if token < sampling.sampleable:
                index = self._index(token)
                self.counts[index] += 1
                penalty = params.frequency_penalty * self.counts[index] + params.presence_penalty
                _PENALTIES.pack_into(self.rows, index * _ROW.size + _PENALTIES_AT, self._rules.repetition, penalty)

    def ban(self, token: int) -> None:
        if token < self._rules.sampling.sampleable:
            _BIAS.pack_into(self.rows, self._index(token) * _ROW.size + _BIAS_AT, -math.inf)

    def _index(self, token: int) -> int:
        """Adds a row that changes nothing, if the token has none."""
        index = bisect.bisect_left(self._tokens, token)
        if index == len(self._tokens) or self._tokens[index] != token:
            self._tokens.insert(index, token)
            self.counts.insert(index, 0)
            self.rows[index * _ROW.size : index * _ROW.size] = _ROW.pack(token, 0, 1, 0)
        return index


class Edits:
    """Of one sequence, whose tokens only ever grow."""

    __slots__ = ("_lookahead", "_rules", "_sampling", "_table")

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._rules: _Rules | None = None
        self._table: _Table | None = None
        self._lookahead: Lookahead | None = None

    def release(self) -> None:
        self._rules = self._table = self._lookahead = None

    def drop_lookahead(self) -> None:
        self._lookahead = None

    def drop_table(self) -> None:
        self._table = None

    @property
    def need_only_counts(self) -> bool:
        """They follow from how often each token has come, and not from the order."""
        return self._sampling.constraint is None and not self._get_rules().lead_lengths

    @property
    def repetition(self) -> float:
        return self._get_rules().repetition

    def size(self, length: int, prompt_length: int) -> int:
        """The most bytes that ``rows`` gives at this length."""
        sampling, table = self._sampling, self._table
        if table:
            count = len(table.rows) // _ROW.size + length - table.length
        else:
            count = len(sampling.params.logit_bias or ()) + len(sampling.endings)
            count += sampling.penalized(length, prompt_length)
        return _ROW.size * min(count + len(sampling.bad_words), sampling.sampleable)

    def lookahead(self, tokens: "array[int]", prompt_length: int) -> Lookahead | None:
        """For a draft after these tokens. None without a constraint."""
        if (constraint := self._sampling.constraint) is None:
            return None
        if self._lookahead is None or self._lookahead.length != len(tokens) - prompt_length:
            self._lookahead = Lookahead(constraint, tokens[prompt_length:])
        return self._lookahead

    def mask(self, tokens: "array[int]", prompt_length: int, ahead: int = 0) -> Array | None:
        """For the token after these, and so many drafted ones that the ``lookahead`` has taken."""
        lookahead, allowed = self.lookahead(tokens, prompt_length), self._get_rules().allowed
        if lookahead is None:
            return allowed
        words = lookahead.masks[ahead]
        return words if allowed is None else allowed & words

    def rows(self, tokens: "array[int]", draft: "array[int]", prompt_length: int) -> bytearray:
        """The EDITs for the token after these and the draft. They are valid until the sequence grows."""
        rules, replied = self._get_rules(), len(tokens) - prompt_length
        min_tokens, table = self._sampling.params.min_tokens, self._get_table(tokens, len(tokens), prompt_length)
        banned: list[int] = []
        if rules.lead_lengths:
            tail = tokens[max(prompt_length, len(tokens) - rules.lead_lengths[-1]) :] + draft
            for length in rules.lead_lengths[: bisect.bisect(rules.lead_lengths, len(tail))]:
                banned += rules.word_ends.get(tail[-length:].tobytes(), ())
        if replied < min_tokens <= replied + len(draft):
            table = _Table(rules, tokens + draft, prompt_length, bans_endings=False)
        elif draft or banned:  # neither may outlast this step
            table = table.copy()
            table.extend(draft)
        for token in banned:
            table.ban(token)
        return table.rows

    def counted(self, tokens: "array[int]", length: int, prompt_length: int) -> "tuple[bytearray, array[int]]":
        """The EDITs for the token after so many, of which only these are known and counted, and each one's count."""
        table = self._get_table(tokens, length, prompt_length)
        return table.rows, table.counts

    def _get_table(self, tokens: "array[int]", length: int, prompt_length: int) -> _Table:
        bans_endings = length - prompt_length < self._sampling.params.min_tokens
        if self._table is None or self._table.bans_endings != bans_endings:
            self._table = _Table(self._get_rules(), tokens, prompt_length, bans_endings)
        self._table.extend(tokens[self._table.length :])
        return self._table

    def _get_rules(self) -> _Rules:
        if self._rules is None:
            sampling = self._sampling
            key = id(sampling.params), id(sampling.bad_words), sampling.sampleable  # the rules keep both alive
            self._rules = _shared_rules[key] = _shared_rules.get(key) or _Rules(sampling)
        return self._rules
