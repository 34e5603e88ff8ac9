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
    r"|(?i:\bcorrection\**:|\bI meant?)|改[成为]|[更纠订]正[为:]|(?<![问作回解])答:"
    r"|(?:答案(?:选项)?|正确的?选项)(?:应该?|应当|就|只能)?(?:是|为|选择?)?"
    r"|(?<!不)(?:(?:故|应该?|应当|所以|因此|[本此该]题|我|改|最终)(?:选择?|答)|应该?[是为])"
    r"|\\boxed|\\fbox|\[\[(?=.\]\])|<\|begin_of_box\|>"
)
_CLOSERS = r"[\s*)\]}】」”\"']{0,4}"
_ANNOUNCED = (
    rf"(?:{_CUE}){_GAP}{_ALONE}",
    rf"(?m)(?:{_CUE}){_GAP}{_SMALL}",
    rf"(?m){_ALONE}{_CLOSERS}(?i:is (?:the |my )?(?:(?:correct|right|best|final) )?answer"
    r"|is the (?:correct|right|best) (?:option|choice|one)|is (?:correct|right)(?=[.!]|\s*$| because))",
    rf"{_ALONE}{_CLOSERS}(?:选?项)?(?:才?[是为]正确答案|才是|才对|当选)",
    r"(?m)(?:(?i:\b(?:no|wait|sorry|actually),(?: it is| it['’]s)?|\b(?:but|actually) it(?: is|['’]s))"
    rf"|(?:^|[,.。!])(?:不对?|错了|等等),(?:其实)?[是选]?|其实[是选]){_GAP}{_ALONE}[)*.。! ]*$",
)
_SUPPOSED = re.compile(
    r"(?:(?i:\b(?:if|suppose|assum(?:e|ing)|whether|why not|thought|(?:some|many|might|may) (?:think|say))"
    r"(?: that)? (?:the )?(?:correct |right )?answer(?: is| was| were)?)"
    rf"|(?:如果|若|假[如设]|以为)(?:正确)?答案[是为选]?){_GAP}$"
)
_SIMPLIFIED = str.maketrans("應該當為選項擇確對錯終題", "应该当为选项择确对错终题")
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
    r"|(?:(?:[、和与/]| and )[A-Z]){0,9}(?: are (?:all |both )?(?:wrong|incorrect)"
    r"|(?:选?项)?[均都](?:不对|不正确|是?错))"
    r"|(?:选?项)?(?:不对|不正确|不是|是?错))"
)
_NEXT_QUESTION = re.compile(r"\n\W{0,4}(?:Question|Q|问题?|题目)\s*\d*\s*:")
_LISTED = re.compile(r"^\W{0,4}A[.)、:].*\n+\W{0,4}B[.)、:]", re.MULTILINE)


def letter(reply: str, options: Mapping[str, str], question: str = "") -> str | None:
    """The last letter that is announced; or else one that stands alone; or else the one option whose text is there.

    A base model goes on to questions of its own, whose answers do not count.
    """
    text = unicodedata.normalize("NFKC", reply).strip()
    whole = text.translate(_SIMPLIFIED)
    if found := _chosen(_NEXT_QUESTION.split(whole, maxsplit=1)[0], options) or _chosen(whole, options):
        return found
    found = _quoted(text, options)
    repeats_the_question = found and "\n" in text and texts.contains(question, options[found])
    return (
        None if repeats_the_question and not texts.same_text(text.partition("\n")[0], options[found or ""]) else found
    )


def _is_ruled_out(text: str, at: int) -> bool:
    """Whether the letter at this place is called wrong, or only supposed."""
    return bool(_REJECTED.match(text, at) or texts.is_denied(text, at) or _SUPPOSED.search(text, max(0, at - 64), at))


def _chosen(text: str, options: Mapping[str, str]) -> str | None:
    def letters(*patterns: str) -> list[tuple[int, str]]:
        found = sorted((it.start(1), it[1].upper()) for pattern in patterns for it in re.finditer(pattern, text))
        return [(at, name) for at, name in found if name in options and not _WORD.match(text, at)]

    def kept(found: list[tuple[int, str]]) -> list[tuple[int, str]]:
        return [(at, name) for at, name in found if not _is_ruled_out(text, at)]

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
