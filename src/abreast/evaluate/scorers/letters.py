"""Finds the option that a reply chooses."""

import re
import unicodedata
from collections.abc import Mapping

from abreast.evaluate.scorers import texts

_ALONE = r"(?<![A-Za-z0-9'’])([A-Z])(?![A-Za-z0-9'’])"
_SMALL = r"(?<![A-Za-z0-9'’\\])([a-z])(?=[)\]}*.。 \t]*$|\))"
_GAP = r"(?:[\s:=*_`$\"'“‘「【】(\[{<>-]|\\[(\[]|\\(?:text|math)[a-z]*|(?i:option|choice|letter)|选项){0,12}"
_ADVERB = r"(?:,? (?:actually|therefore|thus|then|clearly|definitely|probably|most likely|likely|indeed|here),?)?"
_BE = rf"{_ADVERB}(?: is| was|(?: would| should| must| will| has to| seems to| appears to) be){_ADVERB}"
_CUE = (
    rf"(?i:answer(?: to (?:the|this) question)?(?:{_BE})?|(?:option|choice|correct one|right one){_BE}"
    r"|(?:correct|best|right|final|my) (?:option|choice)"
    r"|\b(?:I|we)(?:['’]d|['’]ll| would| will)? (?:choose|pick|select|go with)|\banswer to|\bit (?:should|must) be)"
    r"|(?:答案(?:选项)?|正确的?选项)(?:应该?|应当|就|只能)?(?:是|为|选择?|改为)?"
    r"|(?:故|应该?|应当|所以|因此|[本此该]题|我|改|最终)(?:选择?|答)|(?<!不)应该?[是为]|\\boxed|\\fbox"
)
_CLOSERS = r"[\s*)\]}】」”\"']{0,4}"
_ANNOUNCED = (
    rf"(?:{_CUE}){_GAP}{_ALONE}",
    rf"(?m)(?:{_CUE}){_GAP}{_SMALL}",
    rf"(?m){_ALONE}{_CLOSERS}(?i:is (?:the |my )?(?:(?:correct|right|best|final) )?answer"
    r"|is the (?:correct|right|best) (?:option|choice|one)|is (?:correct|right)(?=[.!]|\s*$| because))",
    rf"{_ALONE}{_CLOSERS}(?:选?项)?(?:才?[是为]正确答案|才是|才对|当选)",
)
_IMPLIED = (
    rf"(?:(?<![不若果能误错])选择?(?!项)|(?:正确|错误|不对)的(?:一项|选项)?[是为]|只有){_GAP}{_ALONE}",
    rf"(?m)(?:所以|因此|显然|故|即|[是为]|(?i:\b(?:so|thus|hence|therefore|is|it['’]s)\b,?)){_GAP}{_ALONE}[)*.。 ]*$",
)
"""Weaker, since a reply that goes through the options says such things of several."""
_APPROVED = rf"{_ALONE}{_CLOSERS}(?:选?项)?(?:正确|是正确的|是对的|符合题意)"
_LEADING = r"^[*(]*([A-Z])[.)、:。]"
_WORD = re.compile(r"A (?!(?:is|and|or|because|since|as|which|would|but|for)\b)[a-z]|I (?!(?:is|because)\b)[a-z]")
_REJECTED = re.compile(
    rf".{_CLOSERS}(?:(?i:(?:is|was) (?:wrong|incorrect|false|not (?:right|correct|the answer))\b)"
    r"|(?:选?项)?(?:不对|不正确|不是|是?错))"
)
_NEXT_QUESTION = re.compile(r"\n\W{0,4}(?:Question|Q|问题|题目)\s*\d*\s*:")
_LISTED = re.compile(r"^\W{0,4}A[.)、:].*\n+\W{0,4}B[.)、:]", re.MULTILINE)


def letter(reply: str, options: Mapping[str, str], question: str = "") -> str | None:
    """The last letter that is announced; or else one that stands alone; or else the one option whose text is there.

    A base model goes on to questions of its own, whose answers do not count.
    """
    text = unicodedata.normalize("NFKC", reply).strip()
    own = _NEXT_QUESTION.split(text, maxsplit=1)[0]
    if found := _chosen(own, options) or _chosen(text, options):
        return found
    found = _quoted(text, options)
    repeats_the_question = found and "\n" in text and texts.contains(question, options[found])
    return (
        None if repeats_the_question and not texts.same_text(text.partition("\n")[0], options[found or ""]) else found
    )


def _chosen(text: str, options: Mapping[str, str]) -> str | None:
    def letters(*patterns: str) -> list[tuple[int, str]]:
        found = sorted((it.start(1), it[1].upper()) for pattern in patterns for it in re.finditer(pattern, text))
        return [(at, name) for at, name in found if name in options and not _WORD.match(text, at)]

    def kept(found: list[tuple[int, str]]) -> list[tuple[int, str]]:
        return [it for it in found if not _REJECTED.match(text, it[0]) and not texts.is_denied(text, it[0])]

    first, _, rest = text.partition("\n")
    bare = first.strip(texts.ENDS + "()").upper()
    if bare in options and _LISTED.search(rest) and re.search(r"(?:Answer|答案是?):\s*[A-Z]\b", rest):
        return bare  # what follows is another question
    if announced := kept(letters(*_ANNOUNCED)):
        return announced[-1][1]
    if bare in options:
        return bare
    leading = [] if _LISTED.match(text) else letters(_LEADING)
    if implied := kept(letters(*_IMPLIED)) or kept(leading) or kept(letters(_APPROVED)):
        return implied[-1][1]
    alone = kept(letters(_ALONE))
    if alone and (len({name for _, name in alone}) == 1 or (alone[0][0] < len(first) and not _LISTED.match(text))):
        return alone[0][1]
    return None


def _quoted(text: str, options: Mapping[str, str]) -> str | None:
    quoted = [name for name, option in options.items() if texts.plain(option) and texts.contains(text, option)]
    # "New York" is also there when "New York City" is
    whole = [it for it in quoted if not any(texts.contains(options[other], options[it]) for other in {*quoted} - {it})]
    return whole[0] if len(whole) == 1 else None
