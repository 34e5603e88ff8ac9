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
    spaced = r"\s?".join(map(re.escape, re.split(r" |(?<=[\u4e00-\u9fff])|(?=[\u4e00-\u9fff])", part)))
    spaced = re.sub(r"^(?:\\s\?)+|(?:\\s\?)+$", "", spaced)
    return (found.start() for found in re.finditer(rf"(?<!{before}){spaced}(?!{after})", text))


def contains(reply: str, answer: str) -> bool:
    """As whole words that are not denied. A number is compared as one, and with the announced one if there is any."""
    text, part = plain(reply), plain(answer)
    if not part:
        return answer.strip() in reply
    if numbers.is_number(part):
        found = numbers.announced(reply)
        given = [found] if found else [it for start, it in numbers.each(text) if not is_denied(text, start)]
        return numbers.value(part) in map(numbers.value, given or numbers.in_words(text))
    return any(not is_denied(text, start) for start in _places(text, part))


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
