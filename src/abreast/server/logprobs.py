"""Logprobs in the API's three formats. All are finite, since a logit that is not finite fails its request."""

from collections.abc import Iterator

from abreast.core.step import Array
from abreast.engine.request import Request
from abreast.server.protocol import Json


class TokenNames:
    def __init__(self, request: Request, as_ids: bool | None) -> None:
        self._pieces, self._as_ids = request.pieces, as_ids

    def data(self, token: int) -> bytes:
        return self._pieces[token] if self._pieces else b""

    def __call__(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids or not self._pieces else self._pieces.text(token)


def _rows(records: Array, top: int) -> Iterator[tuple[int, float, list[tuple[int, float]]]]:
    columns = records["token"], records["logprob"], records["top_tokens"][:, :top], records["top_logprobs"][:, :top]
    for token, logprob, tokens, logprobs in zip(*(column.tolist() for column in columns), strict=True):
        yield token, logprob, list(zip(tokens, logprobs, strict=True))


def for_chat(records: Array, top: int, name_of: TokenNames) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": name_of(token), "logprob": logprob, "bytes": list(name_of.data(token))}

    rows = _rows(records, top)
    return {"content": [entry(token, own) | {"top_logprobs": [entry(*it) for it in tops]} for token, own, tops in rows]}


def for_completion(records: Array, top: int, name_of: TokenNames) -> Json:
    """Where two tokens have the same text, the likelier gets the key: lm-eval finds the greedy token by that value."""
    result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
    for token, logprob, tops in _rows(records, top):
        entries: dict[str, float] = {}
        for each, value in (*tops, (token, logprob)):
            entries.setdefault(name_of(each), value)
        for column, cell in zip(result.values(), (name_of(token), logprob, entries), strict=True):
            column.append(cell)
    return result


def of_prompt(request: Request) -> list[Json | None]:
    """In vLLM's format."""
    return [
        row and {str(token): {name: getattr(it, name) for name in it.__slots__} for token, it in row.items()}
        for row in request.table(request.first.scores, True, compact=True)
    ]
