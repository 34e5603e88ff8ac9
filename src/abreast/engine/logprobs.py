"""Logprob records as the dicts that callers read."""

from collections.abc import Callable, Sequence
from typing import Any

from abreast.api.outputs import Logprob
from abreast.core.step import Array

DICT_BYTES, ENTRY_BYTES = 240, 230
"""What a position, and each of its entries, takes once it is made of Python objects."""


class LogprobTable(Sequence[Any]):
    """Reads like a list of dicts, but makes each when asked, and so takes a thirtieth of the memory."""

    def __init__(self, records: Array, decode: Callable[[int], str] | None, blank_first: bool) -> None:
        self._records = records
        self._decode = decode
        self._blank_first = blank_first

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int | slice) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        if place == 0 and self._blank_first:
            return None
        token, logprob, rank, top_tokens, top_logprobs = self._records[place].item()
        entries = {token: self._entry(token, logprob, rank)}
        for rank, (token, logprob) in enumerate(zip(top_tokens.tolist(), top_logprobs.tolist(), strict=True), 1):
            if token not in entries:
                entries[token] = self._entry(token, logprob, rank)
        return entries

    def _entry(self, token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, self._decode(token) if self._decode else None)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Sequence)
            and len(self) == len(other)
            and all(ours == theirs for ours, theirs in zip(self, other, strict=True))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return f"<logprobs of {len(self)} tokens>"
