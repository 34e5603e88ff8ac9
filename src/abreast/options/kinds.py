"""The kinds of value that an option takes. One declaration checks a keyword and parses a flag."""

import ast
import dataclasses
import json
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from abreast.core.errors import AbreastError, brief, did_you_mean
from abreast.core.sizes import parse_size

_ABBREVIATED = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")


@dataclass(frozen=True)
class Kind:
    expects: str
    convert: Callable[[Any], Any]
    """Returns the normal form of a value, or raises ValueError or TypeError."""
    from_text: Callable[[str], Any] = str
    choices: tuple[str, ...] = ()

    def check(self, name: str, value: Any, error: type[AbreastError], secret: bool = False) -> Any:
        try:
            return self.convert(value)
        except AbreastError:
            raise
        except (ValueError, TypeError, OverflowError):
            hint = did_you_mean(value, self.choices) if isinstance(value, str) else ""
            raise error(f"{name} must be {self.expects}, not {'***' if secret else brief(value)}.{hint}") from None


def _require(holds: bool, value: Any) -> Any:
    if not holds:
        raise ValueError
    return value


def _integer(value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return operator.index(_require(not isinstance(value, bool), value))


def whole(low: int, high: int | None = None) -> Kind:
    def convert(value: Any) -> Any:
        number = _integer(value)
        return _require(low <= number and (high is None or number <= high), number)

    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    return Kind(f"a whole number {span}", convert, int)


def real(low: float, high: float = math.inf, *, above: bool = False) -> Kind:
    def convert(value: Any) -> Any:
        number = float(_require(not isinstance(value, bool | str | bytes), value))
        return _require(math.isfinite(number) and low <= number <= high and not (above and number == low), number)

    span = f"{'above' if above else 'of at least'} {low:g}" + (f" and at most {high:g}" if high < math.inf else "")
    return Kind(f"a number {span}", convert, float)


def choice(*names: str, **aliases: str) -> Kind:
    def convert(value: Any) -> Any:
        name = str(value).lower().removeprefix("torch.")
        name = aliases.get(name, name)
        return _require(name in names, name)

    return Kind(f"one of {', '.join(names)}", convert, choices=names)


def list_of(item: Kind, expects: str) -> Kind:
    """A list. A single item is taken as a list of one."""

    def convert(value: Any) -> list[Any]:
        lone = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
        return [item.convert(each) for each in ([value] if lone else value)]

    return Kind(expects, convert, item.from_text)


def _abbreviated(value: Any) -> Any:
    """As in vLLM, ``32k`` is 32,000 and ``32K`` is 32,768; likewise m, g and t. Other values are left as they are."""
    if not (isinstance(value, str) and (match := _ABBREVIATED.fullmatch(value.strip()))):
        return value
    number, letter = match.groups()
    return int(Fraction(number) * (1024 if letter.isupper() else 1000) ** ("kmgt".index(letter.lower()) + 1))


def tokens(low: int, auto: bool = False) -> Kind:
    """A count of tokens. With ``auto``, that word and -1 stand for None."""

    def from_text(text: str) -> int:
        return -1 if auto and text.strip().lower() == "auto" else int(_abbreviated(text))

    def convert(value: Any) -> Any:
        number = from_text(value) if isinstance(value, str) else value
        return None if auto and number == -1 else whole(low).convert(number)

    return Kind(f"{whole(low).expects}, such as 4096, 32k or 32K{', or auto' if auto else ''}", convert, from_text)


def _size(value: Any) -> Any:
    size = parse_size(value) if isinstance(value, str) else int(real(1).convert(value))
    return _require(size > 0, size)


def parse_address(text: str) -> tuple[str, int]:
    name, _, port = text.removeprefix("tcp://").rpartition(":")
    return _require(name != "", name.strip("[]")), whole(1, 65535).convert(int(port))


def _dict_from_text(text: str) -> Any:
    """JSON, or a Python literal, which is how messages spell a dict."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(text)
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError from None


INTEGER = Kind("a whole number", _integer, int)
SWITCH = Kind("True or False", lambda value: bool(_require(value in (True, False), value)))
TEXT = Kind("a string that is not empty", lambda value: _require(isinstance(value, str) and value != "", value))
TEXTS = list_of(TEXT, "a list of strings")
PATH = Kind("a name or a path", lambda value: TEXT.convert(os.fspath(value)))
ADDRESS = Kind("host:port, such as 10.0.0.1:29500", lambda value: parse_address(TEXT.convert(value)) and value)
SIZE = Kind('a number of bytes, or a size such as "2GiB"', _size)
MAPPING = Kind("a dict (JSON in a flag)", lambda it: dict(_require(isinstance(it, Mapping), it)), _dict_from_text)


def option(default: Any, kind: Kind, doc: str, *flags: str, secret: bool = False) -> Any:
    """A dataclass field that is an option. ``flags`` are its spellings besides ``--its-name``."""
    return dataclasses.field(default=default, repr=not secret, metadata={"kind": kind, "doc": doc, "flags": flags})


def check_options(options: Any, error: type[AbreastError]) -> None:
    """Brings each option of a dataclass to its normal form. None stands for the default."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if value is None and field.default is not dataclasses.MISSING:
            value = field.default
        else:
            value = field.metadata["kind"].check(field.name, value, error, secret=not field.repr)
        object.__setattr__(options, field.name, value)
