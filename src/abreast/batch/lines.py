"""JSON lines, in and out. A whole file is checked before the model loads."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from abreast.core.errors import AbreastError, ConfigError, RequestError, brief

Json = dict[str, Any]
_MAX_SHOWN = 5
_WHOLE_BELOW = 3
"""A value that lies deeper than this in a result is encoded in one piece."""


class Line(NamedTuple):
    number: int
    """In its file, from 1."""
    fields: Json
    for_server: bool = False
    """The server's code makes its requests."""


class Result(NamedTuple):
    pieces: Iterable[bytes]
    """Of one line of JSON. They are made as they are written, since logprobs take much memory as objects."""
    error: str | None = None
    """Why the line failed, if it did."""


def read_lines(text: str, name: str, example: str, check: Callable[[int, Any], Line]) -> list[Line]:
    """``check`` takes a line's number and value, and raises if it cannot be run."""
    lines, faults = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):  # concatenated files each keep their byte-order mark
            try:
                lines.append(check(number, _parse(line, example)))
            except AbreastError as error:
                faults.append(f"Line {number}: {error}")
    if faults and text.lstrip().startswith(("[", "{\n")):
        raise ConfigError(f"{name} is not JSON lines. Write one object a line, as `jq -c '.[]'` does from a list.")
    if faults:
        rest = f" {len(faults) - _MAX_SHOWN} more lines are wrong." if len(faults) > _MAX_SHOWN else ""
        raise ConfigError(f"{name} cannot be run. {' '.join(faults[:_MAX_SHOWN])}{rest}")
    if not lines:
        raise ConfigError(f"{name} holds no prompts. Write one a line, such as {example}.")
    return lines


def _finite(text: str) -> float:
    if math.isinf(float(text)):
        raise RequestError(f"the number {brief(text)} is too large for a float. Write it as a string.")
    return float(text)


def _parse(line: str, example: str) -> Any:
    try:
        # pandas writes an empty cell as NaN, which the strict JSON of the results could not hold. It becomes null.
        return json.loads(line, strict=False, parse_constant=lambda _: None, parse_float=_finite)
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        where = f" ({error.msg}: column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
        raise RequestError(f"it is not JSON{where}. Write it like {example}.") from None


def digest(values: Iterable[Any]) -> str:
    """The order of keys counts, since it shapes the results: that of a schema's properties, for one."""
    total = hashlib.sha256()
    for value in values:
        total.update(json.dumps(value).encode() + b"\n")
    return total.hexdigest()[:24]


def encode(result: Json) -> Iterator[bytes]:
    """A lone surrogate, which the input can hold, goes back as its escape."""
    return (piece.encode(errors="backslashreplace") for piece in _pieces(result, _WHOLE_BELOW))


def _pieces(value: Any, depth: int) -> Iterator[str]:
    """Down to the rows of a logprob table. As one string, a table would not fit in the memory plan."""
    is_table = isinstance(value, Sequence) and not isinstance(value, str | list)
    if is_table or (depth and isinstance(value, list) and value and isinstance(value[0], dict)):
        yield "["
        for index, each in enumerate(value):
            yield ", " if index else ""
            yield from _pieces(each, 0 if is_table else depth - 1)
        yield "]"
    elif depth and isinstance(value, dict):
        yield "{"
        for index, (key, each) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key, ensure_ascii=False)}: "
            yield from _pieces(each, depth - 1)
        yield "}"
    else:
        yield json.dumps(value, ensure_ascii=False, default=dataclasses.asdict)
