"""IFEval's 25 kinds of instruction (Zhou et al., 2023). Their names and arguments are those of its data."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from abreast.evaluate.extras import need

METRICS = ("prompt_strict", "instruction_strict", "prompt_loose", "instruction_loose")
Instruction = tuple[str, Mapping[str, Any]]
_ABBREVIATIONS = "mr mrs ms dr prof sr jr st vs inc ltd co corp a.m p.m u.s u.k u.s.a ph.d d.c"
_POSTSCRIPTS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}


def _within(count: int, relation: str, bound: Any) -> bool:
    return {"less than": count < float(bound), "at least": count >= float(bound)}[relation]


def _is_in(text: str, language: str) -> bool:
    """Text in which no language can be told passes, as in the reference."""
    library = need("langdetect", "IFEval")
    library.DetectorFactory.seed = 0
    try:
        return bool(library.detect(text) == language)
    except library.LangDetectException:
        return True


@functools.cache
def _splitter() -> Any:
    """Punkt with a list of abbreviations. The reference uses its trained English model, which is a download."""
    punkt = need("nltk.tokenize.punkt", "IFEval")
    parameters = punkt.PunktParameters()
    parameters.abbrev_types = set(_ABBREVIATIONS.split())
    return punkt.PunktSentenceTokenizer(parameters)


def _capital_words(text: str) -> int:
    words = need("nltk.tokenize", "IFEval").NLTKWordTokenizer()
    return sum(word.isupper() for sentence in _splitter().tokenize(text) for word in words.tokenize(sentence))


def _parts(pieces: Sequence[str]) -> list[str] | None:
    """None if one between the first and the last is empty."""
    stripped = [piece.strip() for piece in pieces]
    return [piece for piece in stripped if piece] if all(stripped[1:-1]) else None


def _two_responses(text: str) -> bool:
    parts = _parts(text.split("******")) or []
    return len(parts) == len(set(parts)) == 2


def _first_word(text: str, count: int, place: int, word: str) -> bool:
    paragraphs = text.split("\n\n")
    if sum(bool(it.strip()) for it in paragraphs) != count or not 0 < place <= count:
        return False
    first = next(iter(paragraphs[place - 1].split()), "")
    return re.split(r"[.,?!'\"]", first.lstrip("'").lstrip('"'))[0].lower() == word.lower()


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?:json|Json|JSON)?", "", text.strip()).removesuffix("```").strip())
    except (ValueError, RecursionError):
        return False
    return True


def _highlights(text: str) -> int:
    return sum(bool(it.strip()) for mark in (r"\*", r"\*\*") for it in re.findall(rf"{mark}([^\n*]*){mark}", text))


def _count(pattern: str, text: str, flags: int = 0) -> int:
    return len(re.findall(pattern, text, flags))


def _whole(number: Any) -> int:
    return int(float(number))


_CHECKS: dict[str, Callable[[str, Mapping[str, Any]], Any]] = {
    "keywords:existence": lambda text, it: all([_count(word, text, re.I) for word in it["keywords"]]),  # noqa: C419
    "keywords:frequency": lambda text, it: _within(
        _count(it["keyword"].strip(), text, re.I), it["relation"], it["frequency"]
    ),
    "keywords:forbidden_words": lambda text, it: (
        not sum(_count(rf"\b{w}\b", text, re.I) for w in it["forbidden_words"])
    ),
    "keywords:letter_frequency": lambda text, it: _within(
        text.lower().count(it["letter"].lower()), it["let_relation"], it["let_frequency"]
    ),
    "language:response_language": lambda text, it: _is_in(text, it["language"]),
    "length_constraints:number_sentences": lambda text, it: _within(
        len(_splitter().tokenize(text)), it["relation"], it["num_sentences"]
    ),
    "length_constraints:number_paragraphs": lambda text, it: (
        len(_parts(text.split("***")) or ()) == _whole(it["num_paragraphs"])
    ),
    "length_constraints:number_words": lambda text, it: _within(
        len(need("nltk.tokenize", "IFEval").RegexpTokenizer(r"\w+").tokenize(text)), it["relation"], it["num_words"]
    ),
    "length_constraints:nth_paragraph_first_word": lambda text, it: _first_word(
        text, _whole(it["num_paragraphs"]), _whole(it["nth_paragraph"]), it["first_word"]
    ),
    "detectable_content:number_placeholders": lambda text, it: (
        _count(r"\[.*?\]", text) >= _whole(it["num_placeholders"])
    ),
    "detectable_content:postscript": lambda text, it: _count(
        _POSTSCRIPTS.get(marker := it["postscript_marker"].strip(), marker.lower()), text.lower()
    ),
    "detectable_format:number_bullet_lists": lambda text, it: (
        sum(_count(rf"^\s*{mark}.*", text, re.M) for mark in (r"\*[^*]", "-")) == _whole(it["num_bullets"])
    ),
    "detectable_format:constrained_response": lambda text, _: _count(r"My answer is (?:yes|no|maybe)\.", text),
    "detectable_format:number_highlighted_sections": lambda text, it: _highlights(text) >= _whole(it["num_highlights"]),
    "detectable_format:multiple_sections": lambda text, it: (
        _count(rf"{it['section_spliter'].strip()}\s?\d+", text) >= _whole(it["num_sections"])
    ),
    "detectable_format:json_format": lambda text, _: _is_json(text),
    "detectable_format:title": lambda text, _: any(
        title.lstrip("<").rstrip(">").strip() for title in re.findall(r"<<.+>>", text)
    ),
    "combination:two_responses": lambda text, _: _two_responses(text),
    "combination:repeat_prompt": lambda text, it: (
        text.strip().lower().startswith(it["prompt_to_repeat"].strip().lower())
    ),
    "startend:end_checker": lambda text, it: text.strip().strip('"').lower().endswith(it["end_phrase"].strip().lower()),
    "startend:quotation": lambda text, _: re.fullmatch(r'".*"', text.strip(), re.DOTALL),
    "change_case:capital_word_frequency": lambda text, it: _within(
        _capital_words(text), it["capital_relation"], it["capital_frequency"]
    ),
    "change_case:english_capital": lambda text, _: text.isupper() and _is_in(text, "en"),
    "change_case:english_lowercase": lambda text, _: text.islower() and _is_in(text, "en"),
    "punctuation:no_comma": lambda text, _: "," not in text,
}


def validate(instructions: Sequence[Instruction]) -> None:
    """Raises a ValueError for one that cannot be checked."""
    for name, arguments in instructions:
        if name not in _CHECKS:
            raise ValueError(f"{name!r} is not one of IFEval's instructions")
        try:
            _CHECKS[name]("1", arguments)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, re.error):
            raise ValueError(f"the kwargs of {name} are missing or wrong") from None


def _loosened(reply: str) -> Iterator[str]:
    """With and without its first line, its last line, and its asterisks."""
    lines = reply.split("\n")
    for text in (reply, *("\n".join(kept).strip() for kept in (lines[1:], lines[:-1], lines[1:-1]))):
        yield from (text, text.replace("*", ""))


def followed(reply: str, instructions: Sequence[Instruction], loose: bool) -> list[bool]:
    forms = [text for text in dict.fromkeys(_loosened(reply) if loose else [reply]) if text.strip()]
    return [any(_CHECKS[name](text, arguments) for text in forms) for name, arguments in instructions]
