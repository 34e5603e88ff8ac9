"""Logprobs in the API's three formats. All are finite, since a logit that is not finite fails its request.

Their lists are iterators, since as Python objects they take fifty times the memory of their records.
"""

import itertools
from collections.abc import Iterator

from abreast.core.step import Array
from abreast.engine.request import Request
from abreast.server.protocol import Json

_ROWS_AT_ONCE = 16


class TokenNames:
    def __init__(self, request: Request, as_ids: bool | None) -> None:
        self._pieces, self._as_ids = request.pieces, as_ids

    def data(self, token: int) -> bytes:
        return self._pieces[token] if self._pieces else b""

    def __call__(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids or not self._pieces else self._pieces.text(token)


def _rows(records: Array, top: int) -> Iterator[tuple[int, float, list[tuple[int, float]]]]:
    for start in range(0, len(records), _ROWS_AT_ONCE):
        part = records[start : start + _ROWS_AT_ONCE]
        columns = part["token"], part["logprob"], part["top_tokens"][:, :top], part["top_logprobs"][:, :top]
        for token, logprob, tokens, logprobs in zip(*(column.tolist() for column in columns), strict=True):
            yield token, logprob, list(zip(tokens, logprobs, strict=True))


def for_chat(records: Array, top: int, name_of: TokenNames) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": name_of(token), "logprob": logprob, "bytes": list(name_of.data(token))}

    rows = _rows(records, top)
    return {"content": (entry(token, own) | {"top_logprobs": [entry(*it) for it in tops]} for token, own, tops in rows)}


def for_completion(records: Array, top: int, name_of: TokenNames) -> Json:
    """Where two tokens have the same text, the likelier gets the key: lm-eval finds the greedy token by that value."""

    def entries(token: int, logprob: float, tops: list[tuple[int, float]]) -> dict[str, float]:
        result: dict[str, float] = {}
        for each, value in (*tops, (token, logprob)):
            result.setdefault(name_of(each), value)
        return result

    return {
        "tokens": map(name_of, map(int, records["token"])),
        "token_logprobs": map(float, records["logprob"]),
        "top_logprobs": itertools.starmap(entries, _rows(records, top)),
    }


def of_prompt(request: Request) -> Iterator[Json | None]:
    """In vLLM's format."""
    return (
        row and {str(token): {name: getattr(it, name) for name in it.__slots__} for token, it in row.items()}
        for row in request.table(request.first.scores, True, compact=True)
    )
