"""Answers that are numbers. They stay text, without thousands separators, until they are compared."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

_NUMBER = re.compile(
    r"(?:(?<![0-9A-Za-z)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?", re.ASCII
)
_TEX_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,?\\[,!])(?=\d{3})")
_FRACTION = re.compile(r"(-?)(?:\\[dt]?frac\{(-?\d+)\}\{(0*[1-9]\d*)\}|(\d+)/(0*[1-9]\d*))")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_GAP = r"(?:[\s:*$¥€£(\[]|\\[$(\[]|about|approximately|约){0,8}"
_REST = r"((?:-\$?)?(?:\.?\d|\\[dt]?frac)(?:[^\n.。;,]|[.,]\d){0,200})"
_CUES = (
    re.compile(
        rf"(?:answer is|final answer|answer(?: would| should| must) be|答案(?:应该?|就)?[是为:]){_GAP}{_REST}", re.I
    ),
    # "Answer:" may also begin the working, and "####" a heading, so here the number must be the line's only one.
    re.compile(rf"(?:answer\**:|^####){_GAP}((?:-\$?)?\.?\d[\d,.]*(?<!\.)(?: [^\d\s]+){{0,2}}?[ .*$]*)$", re.I | re.M),
)
_CLOSE = Decimal("1e-6")
_ENGLISH = "zero one two three four five six seven eight nine ten eleven twelve"
_WORDS = {word: str(at) for words in (_ENGLISH.split(), "零一二三四五六七八九十") for at, word in enumerate(words)}
_IN_WORDS = re.compile(
    rf"(?<![a-z-])(?:{_ENGLISH.replace(' ', '|')})(?![a-z-]| hundred| thousand| million| billion)"
    r"|[零一二两三四五六七八九十百千万亿]+"
)


def _tidy(text: str) -> str:
    """Only full-width forms are folded: ² is no digit, and the Chinese comma separates no thousands."""
    narrow = re.sub(r"[０-９：．－]", lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return _TEX_SEPARATOR.sub(",", narrow).replace("−", "-")


def each(text: str) -> Iterator[tuple[int, str]]:
    """Every number, with its place."""
    return ((found.start(), re.sub("[,$]", "", found[0])) for found in _NUMBER.finditer(_tidy(text)))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def value(number: str) -> Decimal:
    return Decimal(re.sub("[,$]", "", number))


def same_number(one: str, other: str) -> bool:
    return abs(value(one) - value(other)) <= _CLOSE


def last_number(text: str) -> str | None:
    found = list(each(text))
    return found[-1][1] if found else None


def in_words(text: str) -> list[str]:
    """The numbers up to twelve that lower-case text spells out, or up to ten in Chinese."""
    return [_WORDS[word] for word in _IN_WORDS.findall(text.replace("两", "二")) if word in _WORDS]


def boxed(reply: str) -> str | None:
    found = _BOX.findall(reply)
    return found[-1] if found else None


def result_of(text: str) -> str | None:
    """The number that a short answer gives: the first after its last ``=``. A fraction is divided out."""
    result = _tidy(text).rpartition("=")[2]
    first, fraction = next(each(result), None), _FRACTION.search(result)
    if first and fraction and fraction.start() <= first[0]:
        above, below = (Decimal(part) for part in fraction.groups()[1:] if part)
        return f"{(-above if fraction[1] else above) / below:f}"
    return first[1] if first else None


def announced(reply: str) -> str | None:
    """The last number that is boxed, or that follows words such as "the answer is"."""
    text = _tidy(reply)
    cues = sorted((found.end(), found[1]) for pattern in (_BOX, *_CUES) for found in pattern.finditer(text))
    return next(filter(None, (result_of(said) for _, said in reversed(cues))), None)


def answer(reply: str) -> str | None:
    return announced(reply) or last_number(reply)


def of_gold(text: str) -> str | None:
    """A dataset's answer may be a fraction, or a worked solution that ends with the number."""
    last = text.rpartition("####")[2].strip()
    return result_of(last) if _FRACTION.fullmatch(last) else last_number(last)
