"""A pattern is the markup of a format, as text with slots: ``<function=$name>``."""

import functools
import itertools
import re
from collections.abc import Iterable, Sequence

NAME, ID, INDEX, KEY, TYPE = SLOTS = "$name", "$id", "$index", "$key", "$type"
_ATOM = re.compile(
    r'\$(?:name|id|index|key|type)|\s+|<\|"\|>|<[^\s<>$="]+>?|\[/?[A-Z][A-Z_ ]{2,}\]|\w+|.',
    re.DOTALL,
)


@functools.lru_cache(maxsize=1024)
def atoms(pattern: str) -> Sequence[str]:
    """Its slots, tags, words, runs of whitespace and other characters. A model may put whitespace between any two."""
    return tuple(_ATOM.findall(pattern))


def is_tag(atom: str) -> bool:
    return len(atom) > 1 and atom[0] in "<["


def first_atom(pattern: str) -> str:
    return next(iter(atoms(pattern.strip())), "")


def _shared(one: Iterable[str], other: Iterable[str]) -> list[str]:
    return [own for own, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def shared_start(one: str, other: str) -> str:
    return "".join(_shared(atoms(one), atoms(other)))


def shared_end(one: str, other: str) -> str:
    return "".join(reversed(_shared(reversed(atoms(one)), reversed(atoms(other)))))


def fill(pattern: str, **slots: str) -> str:
    return "".join(slots.get(atom[1:], atom) if atom in SLOTS else atom for atom in atoms(pattern))
