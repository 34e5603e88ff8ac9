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
_GAP = r"(?:[\s:*$¥€£(\[\"]|\\[$(\[]|\\(?:text|math)[a-z]*\{|about|approximately|therefore|thus|actually|约){0,8}"
_SIGNED = r"(?:-\$?)?\.?\d[\d,.]*(?<!\.)"
_REASON = r" (?:because|since|as|which)\b|(?:(?<=[\w$])|(?<=\*\*)) \(|因为"
_REST = rf"((?:-\$?)?(?:\.?\d|\\[dt]?frac)(?:(?!{_REASON})[^\n.。;,，；（]|[.,]\d){{0,200}})"
_CUES = (
    re.compile(
        r"(?:answer(?: to (?:the|this) \w+)?(?: is|(?: would| should| must) be)|final answer|<answer>|\"answer\":"
        rf"|\\boxed |答案(?:应该?|就)?(?:[是为為:]|等于)|最终答案){_GAP}{_REST}",
        re.I,
    ),
    # "Answer:" may also begin the working, and "####" a heading, so here the number must be the line's only one,
    re.compile(rf"(?:answer\**:|^####){_GAP}({_SIGNED}(?: [^\d\s]+){{0,2}}?[ .*$]*)$", re.I | re.M),
    # or its line must be the last, and work nothing out.
    re.compile(rf"answer\**:{_GAP}({_SIGNED})\**(?: (?!(?:is|are|makes?|gives?|so)\b)[\w()]+){{1,8}}\.?\s*\Z", re.I),
)
_BOLD = re.compile(rf"\*\*\\?[$¥€£]?({_SIGNED})(?: ?[^\d\s.:*]{{1,16}}){{0,2}}\.?\*\*")
_CLOSE = Decimal("1e-6")
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


def _spellings() -> Iterator[tuple[str, int]]:
    units, tens, digits = _UNITS.split(), _TENS.split(), "零一二三四五六七八九"
    for number in range(100):
        ten, unit = divmod(number, 10)
        yield units[number] if ten < 2 else f"{tens[ten - 2]}-{units[unit]}".removesuffix("-zero"), number
        yield f"{digits[ten]}十{digits[unit]}".removeprefix("一").removesuffix("零") if ten else digits[unit], number


_WORDS = {word: str(number) for word, number in _spellings()}
_IN_WORDS = re.compile(
    r"[a-z-]+(?: (?:hundred|thousand|[mb]illion)(?: and)?(?: [a-z-]+)?)?|[零一二三四五六七八九十百千万亿]+"
)
_NO_NUMBER = re.compile(
    r"\b(?:no|any|this|that|which|the) one\b|\bone of\b|一[共般定样些直起下切旦]|[唯统之同]一|十分(?!钟|之)"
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
    """The numbers below 100 that lower-case text spells out, in English or Chinese."""
    words = _IN_WORDS.findall(_NO_NUMBER.sub(" ", text).replace("两", "二"))
    return [_WORDS[word] for word in words if word in _WORDS]


def of_word(text: str) -> str | None:
    return _WORDS.get(text)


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
    """The announced number; or else the last that is bold in the last line; or else the last of all."""
    bold = _BOLD.findall(_tidy(reply).rstrip().rpartition("\n")[2])
    return announced(reply) or last_number(bold[-1] if bold else reply)


def of_gold(text: str) -> str | None:
    """A dataset's answer may be a fraction, or a worked solution that ends with the number."""
    last = text.rpartition("####")[2].strip()
    return result_of(last) if _FRACTION.fullmatch(last) else last_number(last)
