"""Answers in words. None means that the reply holds no answer."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from abreast.evaluate.extras import need
from abreast.evaluate.scorers import numbers

ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum")
ENDS = " \t.。!*\"'"
_DENIED = re.compile(r"(?:\bnot|n['’]t|不是|并非|而非|不)[ *\"']*$")
_ALIKE = str.maketrans("‘’“”‐–—−、", "''\"\"----,")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_TRIMMED = re.compile(r"^(?:the (?=\w)|[《「\"]|[$¥€£](?=\d[\d,.]*$))|[》」\"?]$")
"""What a right reply may leave out of the answer."""
_JOINT = re.compile(r" |(?<=[\u4e00-\u9fff])|(?=[\u4e00-\u9fff])|(?<=\d)(?=[%°a-z])")
"""Where a space may or may not stand."""


def without_thinking(reply: str) -> str:
    """Thinking that never ends holds no answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def first_line(reply: str) -> str | None:
    return reply.strip().partition("\n")[0].strip() or None


def plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(ENDS).lstrip(ENDS.replace(".", ""))


def same_text(one: str, other: str) -> bool:
    """Ignores case, character width, spacing and a final full stop. Numbers are compared as numbers."""
    one, other = plain(one), plain(other)
    if numbers.is_number(one) and numbers.is_number(other):
        return numbers.value(one) == numbers.value(other)
    return one == other


def is_denied(text: str, start: int) -> bool:
    """Whether a word such as "not" comes just before this place."""
    return bool(_DENIED.search(text, max(0, start - 16), start))


def _places(text: str, part: str) -> Iterator[int]:
    """Chinese has no spaces, so only Latin letters and digits must not run on."""
    before, after = (r"[a-z0-9à-ÿ]" if re.match(r"[a-z0-9à-ÿ]", end) else "(?!)" for end in (part[0], part[-1]))
    spaced = r"\s?".join(re.escape(piece) for piece in _JOINT.split(part) if piece)
    return (found.start() for found in re.finditer(rf"(?<!{before}){spaced}(?!{after})", text))


def _has_number(reply: str, number: str) -> bool:
    if found := numbers.announced(reply):
        return numbers.value(found) == numbers.value(number)
    text = plain(reply)
    given = [it for start, it in numbers.each(text) if not is_denied(text, start)]
    spelled = [it for it in numbers.in_words(text) if not given or it != "1"]  # "one" is often no count
    return numbers.value(number) in map(numbers.value, given + spelled)


def contains(reply: str, answer: str) -> bool:
    """As whole words that are not denied. A number is compared as one, and with the announced one if there is any."""
    text, part = (_FRACTION.sub(r"\1/\2", plain(it).translate(_ALIKE)) for it in (reply, answer))
    if not (part := _TRIMMED.sub("", part) or part):
        return answer.strip() in reply
    if numbers.is_number(part):
        return _has_number(reply, part)
    if (number := numbers.of_word(part)) and _has_number(reply, number):
        return True
    return any(not is_denied(it, start) for it in {text, text.replace("**", "")} for start in _places(it, part))


def captured(reply: str, pattern: str) -> str | None:
    """Of the last match, the first group that took part, or else the whole."""
    found = list(re.finditer(pattern, reply, re.MULTILINE))
    return next((group for group in found[-1].groups() if group is not None), found[-1][0]) if found else None


def rouge(summary: str, reference: str) -> dict[str, float]:
    return {name: float(score.fmeasure) for name, score in _scorer().score(reference, summary).items()}


@functools.cache
def _scorer() -> Any:
    tokens = need("rouge_score.tokenizers", "ROUGE").DefaultTokenizer()  # or the scorer logs that it chose it
    return need("rouge_score.rouge_scorer", "ROUGE").RougeScorer(list(ROUGE), tokenizer=tokens)
