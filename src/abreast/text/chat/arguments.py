"""Reads a call's arguments in the model's notation, and passes them on as JSON while they are written."""

import json
import math
import re
from collections.abc import Callable, Collection
from typing import Any

from abreast.text.chat.formats import JSON, Literals, Tags
from abreast.text.chat.patterns import KEY, TYPE, first_atom
from abreast.text.chat.scanner import SPACE, Emit, Reader, Scanner, finish
from abreast.text.schemas import kind_of, kinds_of_property, property_names

_MAX_DEPTH, _MAX_DIGITS = 64, 4000
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORD, _BARE_KEY = re.compile(r"[\w.+-]*"), re.compile(r"""[^:=,{}()\[\]<>"'\n]*""")
_PLAIN = re.compile(r"""[^"'\\]*""")


class Malformed(Exception):
    """The text is no call, or has ended in the middle of one."""


def _quoted(emit: Emit) -> Emit:
    return lambda text: emit(json.dumps(text, ensure_ascii=False)[1:-1])


def expect(scanner: Scanner, *literals: str) -> Reader[str]:
    yield from scanner.after_space()
    for literal in literals:
        if (yield from scanner.take(literal)):
            return literal
    raise Malformed


class LiteralReader:
    """It mends what has only one reading: a raw newline or a stray quote in a string, a comma too many."""

    def __init__(self, scanner: Scanner, syntax: Literals = JSON) -> None:
        self._scanner, self._quote = scanner, syntax.quote

    def arguments(self, emit: Emit) -> Reader[None]:
        """An object. A model may also write it as a string of JSON, or write nothing for an empty one."""
        if (yield from self._scanner.after_space()) in ("{", "("):
            yield from self._object(emit, 0)
            return
        inner = yield from self.whole_value()
        if inner and not (isinstance(inner, str) and inner.lstrip().startswith("{")):
            raise Malformed
        emit(read_whole(inner or "{}"))

    def whole_value(self) -> Reader[Any]:
        parts: list[str] = []
        yield from self.value(parts.append, 0)
        return json.loads("".join(parts))

    def value(self, emit: Emit, depth: int, followers: str = ",}") -> Reader[None]:
        scanner = self._scanner
        start = yield from scanner.after_space()
        if depth > _MAX_DEPTH or not start:
            raise Malformed
        if start == "{":
            yield from self._object(emit, depth)
        elif start in "[(":
            yield from self._array(emit, depth)
        elif quote := (yield from self._opening_quote()):
            emit('"')
            yield from self._string(quote, _quoted(emit), followers)
            emit('"')
        else:
            word = yield from scanner.run(_WORD)
            is_number = _NUMBER.fullmatch(word) and len(word) < _MAX_DIGITS
            if not (word.lower() in _CONSTANTS or (is_number and (word.lstrip("-").isdigit() or _is_finite(word)))):
                raise Malformed
            emit(_CONSTANTS.get(word.lower(), word))

    def key(self) -> Reader[str]:
        """With the colon after it."""
        parts: list[str] = []
        yield from self._scanner.after_space()
        if quote := (yield from self._opening_quote()):
            yield from self._string(quote, parts.append, ":=")
        elif bare := (yield from self._scanner.run(_BARE_KEY)).strip():
            parts.append(bare)
        else:
            raise Malformed
        yield from expect(self._scanner, ":", "=")
        return "".join(parts)

    def has_more(self, closing: str, is_first: bool) -> Reader[bool]:
        """Reads the comma before the next member, or else the closing bracket."""
        if not is_first and (yield from expect(self._scanner, ",", closing)) == closing:
            return False
        yield from self._scanner.after_space()
        return not (yield from self._scanner.take(closing))

    def _object(self, emit: Emit, depth: int) -> Reader[None]:
        closing, comma = "}" if (yield from expect(self._scanner, "{", "(")) == "{" else ")", ""
        emit("{")
        while (yield from self.has_more(closing, not comma)):
            key = yield from self.key()
            emit(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self.value(emit, depth + 1, f",{closing}")
            comma = ", "
        emit("}")

    def _array(self, emit: Emit, depth: int) -> Reader[None]:
        closing, comma = "]" if (yield from expect(self._scanner, "[", "(")) == "[" else ")", ""
        emit("[")
        while (yield from self.has_more(closing, not comma)):
            emit(comma)
            yield from self.value(emit, depth + 1, f",{closing}")
            comma = ", "
        emit("]")

    def _opening_quote(self) -> Reader[str]:
        for quote in filter(None, (self._quote, '"""', "'''", '"', "'")):
            if (yield from self._scanner.take(quote)):
                return quote
        return ""

    def _string(self, quote: str, emit: Emit, followers: str) -> Reader[None]:
        """A quote ends it only before one of the ``followers``."""
        scanner = self._scanner
        if quote == self._quote:
            yield from read_until(scanner, quote, lambda: scanner.take(quote), emit)
            return
        while True:
            yield from scanner.stream(_PLAIN, emit)
            start = scanner.at
            if (yield from scanner.take(quote)):
                space = yield from scanner.run(SPACE)
                if (following := (yield from scanner.peek())) in followers:
                    return
                if space and following == quote:  # or is a comma missing?
                    raise Malformed
            scanner.at = start
            if not (character := (yield from scanner.peek())):
                raise Malformed
            scanner.at += 1
            emit((yield from self._escape()) if character == "\\" else character)

    def _escape(self) -> Reader[str]:
        """An unknown one keeps its backslash, as in a regex or a Windows path."""
        scanner = self._scanner
        if not (letter := (yield from scanner.peek())):
            raise Malformed
        if letter in _ESCAPES:
            scanner.at += 1
            return _ESCAPES[letter]
        if (code := (yield from self._code_unit("u"))) is None:
            return "\\"
        if 0xD800 <= code < 0xDC00:
            start = scanner.at
            if 0xDC00 <= (low := (yield from self._code_unit("\\u")) or 0) < 0xE000:
                return chr(0x10000 + (code - 0xD800 << 10) + low - 0xDC00)
            scanner.at = start
        return "\ufffd" if 0xD800 <= code < 0xE000 else chr(code)

    def _code_unit(self, lead: str) -> Reader[int | None]:
        scanner, start, digits = self._scanner, self._scanner.at, ""
        if (yield from scanner.take(lead)):
            while len(digits) < 4 and (digit := (yield from scanner.peek())) and digit in "0123456789abcdefABCDEF":
                scanner.at, digits = scanner.at + 1, digits + digit
        if len(digits) == 4:
            return int(digits, 16)
        scanner.at = start
        return None


def _is_finite(number: str) -> bool:
    return math.isfinite(float(number))


def read_whole(text: str) -> str:
    """As JSON."""
    scanner, parts = Scanner(text, ended=True), list[str]()
    finish(LiteralReader(scanner).value(parts.append, 0))
    if finish(scanner.after_space()):
        raise Malformed
    return "".join(parts)


def read_until(scanner: Scanner, marker: str, ends: Callable[[], Reader[bool]], emit: Emit) -> Reader[None]:
    """Passes text on until ``ends`` reads its end, which is tried wherever the marker, or its first tag, may begin."""
    others = re.compile(f"[^{re.escape(marker[0] + marker.lstrip()[0])}]*")
    while True:
        yield from scanner.stream(others, emit)
        start = scanner.at
        if (yield from ends()):
            return
        scanner.at = start
        if not (character := (yield from scanner.peek())):
            raise Malformed
        scanner.at += 1
        emit(character)


class TagReader:
    def __init__(self, scanner: Scanner, syntax: Tags, followers: Collection[str], schema: Any, lenient: bool) -> None:
        """One of the patterns ``followers`` comes after the last argument."""
        self._unseen = property_names(schema)
        # Where each tag has a line of its own, models sometimes leave out a closing one.
        self._ends_unclosed = list(followers) if lenient and syntax.closer.startswith("\n") else []
        self._scanner, self._syntax, self._schema = scanner, syntax, schema
        self._followers = [first_atom(it) for it in followers]

    def arguments(self, emit: Emit) -> Reader[None]:
        scanner, comma = self._scanner, ""
        emit("{")
        while slots := (yield from scanner.match(self._syntax.opener)):
            emit(f"{comma}{json.dumps(slots[KEY], ensure_ascii=False)}: ")
            self._unseen.discard(slots[KEY])
            kinds = kinds_of_property(self._schema, slots[KEY])
            marked = {kind for kind, word in self._syntax.types if word == slots.get(TYPE)}
            kinds = (kinds & marked or kinds) if kinds else marked
            if kinds == {"string"}:
                emit('"')
                yield from self._raw(_quoted(emit))
                emit('"')
            else:
                parts: list[str] = []
                yield from self._raw(parts.append)
                emit(_typed("".join(parts), kinds))
            comma = ", "
        if not (yield from self._sees(self._followers)):
            raise Malformed
        emit("}")

    def _sees(self, patterns: Collection[str]) -> Reader[bool]:
        for pattern in patterns:
            if (yield from self._scanner.sees(pattern)):
                return True
        return False

    def _goes_on(self) -> Reader[bool]:
        """The tag that has just begun ends the call, or opens another of the schema's arguments."""
        scanner = self._scanner
        start = scanner.at = scanner.at - 1
        slots = yield from scanner.match(self._syntax.opener)
        scanner.at = start
        return slots[KEY] in self._unseen if slots else (yield from self._sees(self._ends_unclosed))

    def _raw(self, emit: Emit) -> Reader[None]:
        scanner, (opener, closer), end = self._scanner, self._syntax.escape, self._syntax.closer.rstrip()
        if opener and (yield from scanner.take(opener)):
            end = closer + end

        def ends() -> Reader[bool]:
            """A value may hold its own closing tag, as long as no further markup follows that."""
            if not ((yield from scanner.take(end)) or (yield from scanner.take(end.lstrip()))):
                return bool(self._ends_unclosed) and (yield from scanner.take("\n<")) and (yield from self._goes_on())
            return (yield from self._sees([self._syntax.opener, *self._followers])) or scanner.ran_out

        yield from read_until(scanner, end, ends, emit)


def _typed(raw: str, kinds: Collection[str]) -> str:
    """As JSON. No ``kinds`` stands for any."""
    takes_string = not kinds or "string" in kinds
    try:
        parsed = read_whole(raw if takes_string else re.sub(r"^\s*(-?)0+(?=\d)", r"\1", raw))
    except Malformed:
        return json.dumps(raw, ensure_ascii=False)
    kind = kind_of(json.loads(parsed))
    is_text = takes_string and (kind == "string" or (bool(kinds) and kind not in kinds))
    return json.dumps(raw, ensure_ascii=False) if is_text else parsed
