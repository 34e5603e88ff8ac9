"""JSON for replies. An iterator stands for a list, so that a large reply never has to exist all at once."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from starlette.responses import Response

PIECE_BYTES = 32 << 10


class _HasIterator(Exception):
    pass


def _refuse(value: Any) -> Any:
    raise _HasIterator if isinstance(value, Iterator) else TypeError(f"{type(value).__name__} is not JSON")


_STRICT: dict[str, Any] = {"ensure_ascii": False, "allow_nan": False, "separators": (",", ":")}
_WHOLE, _PLAIN = json.JSONEncoder(default=list, **_STRICT), json.JSONEncoder(default=_refuse, **_STRICT)


def encode(value: Any, encoder: json.JSONEncoder = _WHOLE) -> bytes:
    """Strict JSON. A lone surrogate, which a client can send, goes back as its escape."""
    return encoder.encode(value).encode(errors="backslashreplace")


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def encode_lazily(value: Any) -> Iterator[bytes]:
    """The same bytes, with one item of an iterator in memory at a time."""
    try:
        yield encode(value, _PLAIN)
        return
    except _HasIterator:
        is_object = isinstance(value, dict)
    yield b"{" if is_object else b"["
    for index, item in enumerate(value):
        yield (b"," if index else b"") + (encode(item) + b":" if is_object else b"")
        yield from encode_lazily(value[item] if is_object else item)
    yield b"}" if is_object else b"]"


def pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Joins small parts. Only the last piece is shorter than ``PIECE_BYTES``."""
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    if piece:
        yield bytes(piece)
