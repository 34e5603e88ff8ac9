"""Reads a text that is still being written. A reader is a generator, which yields whenever it needs more.

So what it reads never depends on how the text was cut into chunks.
"""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from abreast.text.chat.patterns import KEY, NAME, SLOTS, atoms

T = TypeVar("T")
Reader = Generator[None, None, T]
Emit = Callable[[str], object]
SPACE = re.compile(r"\s*")
_NAME, _WORD, _KEY = re.compile(r"[\w./-]*"), re.compile(r"[\w-]*"), re.compile(r"""[^<>"'\n]*""")


class Scanner:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text, self.at, self.ended = text, 0, ended
        self.ran_out = False
        """A reader has met the end of the text."""

    def forget(self) -> None:
        """Drops what has been read, once that is most of it. No reader may hold a position."""
        if 2 * self.at >= len(self.text):
            self.text, self.at = self.text[self.at :], 0

    def peek(self) -> Reader[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        self.ran_out |= self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def take(self, literal: str) -> Reader[bool]:
        while len(self.text) - self.at < len(literal) and literal.startswith(self.text[self.at :]):
            if self.ended:
                self.ran_out = True
                return False
            yield
        found = self.text.startswith(literal, self.at)
        self.at += len(literal) if found else 0
        return found

    def stream(self, characters: re.Pattern[str], emit: Emit) -> Reader[None]:
        """Passes on the longest run of these characters, as it comes."""
        while (yield from self.peek()) and (found := characters.match(self.text, self.at)) and found[0]:
            self.at = found.end()
            emit(found[0])

    def run(self, characters: re.Pattern[str]) -> Reader[str]:
        parts: list[str] = []
        yield from self.stream(characters, parts.append)
        return "".join(parts)

    def after_space(self) -> Reader[str]:
        yield from self.run(SPACE)
        return (yield from self.peek())

    def match(self, pattern: str, names: Collection[str] = ()) -> Reader[dict[str, str] | None]:
        """What fills its slots. If it does not match, nothing is read.

        Any whitespace may come before an atom. At the end only the pattern's own is read, since a value may follow.
        """
        start, slots, parts = self.at, {}, atoms(pattern)
        for atom in parts:
            if atom.isspace():
                continue
            yield from self.run(SPACE)
            if atom in SLOTS:
                slots[atom] = yield from self._slot(atom, names)
            if not (slots[atom] if atom in SLOTS else (yield from self.take(atom))):
                self.at = start
                return None
        if parts and parts[-1].isspace():
            yield from self.take(parts[-1])
        return slots

    def sees(self, pattern: str) -> Reader[bool]:
        start = self.at
        found = yield from self.match(pattern)
        self.at = start
        return found is not None

    def _slot(self, slot: str, names: Collection[str]) -> Reader[str]:
        """Nothing, if the text ends in the middle of it."""
        start = self.at
        for name in sorted(names, key=len, reverse=True) if slot == NAME else ():  # it may have any character
            if (yield from self.take(name)) and not (yield from self.run(_NAME)):
                break
            self.at = start
        else:
            yield from self.run({NAME: _NAME, KEY: _KEY}.get(slot, _WORD))
        end = self.at
        return self.text[start:end].strip() if (yield from self.peek()) else ""


def finish(reader: Reader[T]) -> T:
    """Runs a reader whose text has ended."""
    try:
        while True:
            next(reader)
    except StopIteration as stop:
        result: T = stop.value
        return result
