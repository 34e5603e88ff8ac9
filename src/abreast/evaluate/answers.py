"""Finds the answer in a reply, and compares it. None means that the reply holds no answer."""

import functools
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from abreast.evaluate.extras import need

ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_NUMBER = re.compile(
    r"(?:(?<![0-9A-Za-z)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?", re.ASCII
)
_TEX_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,?\\[,!])(?=\d{3})")
_CLOSE = Decimal("1e-6")
_ALONE = r"(?<![A-Za-z0-9'’])([A-Z])(?![A-Za-z0-9'’])"
_ANNOUNCED = re.compile(
    r"(?:(?i:answer(?: is)?|(?:option|choice) is)|答案[是为]?|故选|应选|\\boxed)(?:[\s:*({\[]|(?i:option)|选项){0,8}"
    + _ALONE
)
_WORD = re.compile(r"[AI] (?!(?:is|and|or|because|since|as|which|would|but|for)\b)[a-z]")
_ENDS = " \t.。!*\"'"


def without_thinking(reply: str) -> str:
    """Thinking that never ends holds no answer."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def first_line(reply: str) -> str | None:
    return reply.strip().partition("\n")[0].strip() or None


def last_number(reply: str) -> str | None:
    """Thousands separators do not split it."""
    text = _TEX_SEPARATOR.sub(",", reply).replace("−", "-")
    found = _NUMBER.findall(text)
    return re.sub("[,$]", "", found[-1]) if found else None


def same_number(one: str, other: str) -> bool:
    return abs(Decimal(one) - Decimal(other)) <= _CLOSE


def letter(reply: str, options: Mapping[str, str]) -> str | None:
    """A letter that is announced, or else the first that stands alone; or else the one option whose text is there.

    If the first line is just a letter, that is the answer, whatever follows.
    """
    text = unicodedata.normalize("NFKC", reply).strip()
    if (bare := text.partition("\n")[0].strip(_ENDS + "()").upper()) in options:
        return bare
    alone = [it for it in re.finditer(_ALONE, text) if it[1] in options and not _WORD.match(text, it.start())]
    places = {it.start() for it in alone}
    announced = [it for it in _ANNOUNCED.finditer(text) if it.start(1) in places]
    if found := announced or alone:
        return found[0][1]
    plain = _plain(text)
    quoted = [
        name
        for name, option in options.items()
        if _plain(option) and re.search(rf"(?<![a-z0-9]){re.escape(_plain(option))}(?![a-z0-9])", plain)
    ]
    return quoted[0] if len(quoted) == 1 else None


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(_ENDS).lstrip(_ENDS.replace(".", ""))


def same_text(one: str, other: str) -> bool:
    """Ignores case, character width, spacing and a final full stop. Numbers are compared as numbers."""
    one, other = _plain(one), _plain(other)
    if _NUMBER.fullmatch(one) and _NUMBER.fullmatch(other):
        return Decimal(last_number(one) or 0) == Decimal(last_number(other) or 0)
    return one == other


def rouge(summary: str, reference: str) -> dict[str, float]:
    return {name: float(score.fmeasure) for name, score in _scorer().score(reference, summary).items()}


@functools.cache
def _scorer() -> Any:
    tokens = need("rouge_score.tokenizers", "ROUGE").DefaultTokenizer()  # or the scorer logs that it chose it
    return need("rouge_score.rouge_scorer", "ROUGE").RougeScorer(list(ROUGE), tokenizer=tokens)
