"""Which known names a mistyped one may stand for. Sharing some letters is not enough: --resume is not --runner."""

import re
from collections.abc import Iterable

_MOST = 3
"""With more equally near names than this, none is a useful guess."""
_LONGEST = 200
_FILLERS = ("enable", "use", "num", "new")
"""Words that tools add to the same option, as in max_new_tokens for max_tokens."""
_NEGATIONS = ("no", "disable", "skip", "ignore")


def near_misses(name: str, known: Iterable[str]) -> list[str]:
    """The nearest of the known names: other spellings of it, or else those a typo away, or else its longer forms."""
    if len(name) > _LONGEST or not (typed := _words(name)):
        return []
    others = {each: words for each in known if each != name and (words := _words(each))}
    for is_near in (_is_respelled, _is_mistyped, _is_abbreviated, _lacks_a_word):
        if found := [each for each, words in others.items() if is_near(typed, words)]:
            return found if len(found) <= _MOST else []
    return []


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\W_]+", name.lower())
    return ["no" if word == "disable" else word for word in words]


def _meaningful(words: list[str]) -> list[str]:
    return [word for word in words if word not in _FILLERS] or words


def _is_respelled(typed: list[str], known: list[str]) -> bool:
    return "".join(typed) == "".join(known) or _meaningful(typed) == _meaningful(known)


def _is_mistyped(typed: list[str], known: list[str]) -> bool:
    """One slip in all, or one in each word and two in a long one. Another number makes another name."""
    whole, other = "".join(typed), "".join(known)
    if re.findall(r"\d", whole) != re.findall(r"\d", other):
        return False
    if len(whole) < 6 and whole[0] != other[0] and sorted(whole) != sorted(other):  # top is not stop
        return False
    if min(len(whole), len(other)) >= 3 and _within(whole, other, 1):
        return True
    return len(typed) == len(known) and all(
        _within(a, b, min(2, min(len(a), len(b)) // 4)) for a, b in zip(typed, known, strict=True)
    )


def _is_abbreviated(typed: list[str], known: list[str]) -> bool:
    """As temp for temperature. Among other words, the known one may be the shorter, as in max_model_length."""

    def matches(a: str, b: str) -> bool:
        short, long = sorted((a, b), key=len) if len(typed) > 1 else (a, b)
        return a == b or (len(short) >= 3 and long.startswith(short))

    return len(typed) == len(known) and all(map(matches, typed, known))


def _lacks_a_word(typed: list[str], known: list[str]) -> bool:
    """The last word, or any one of at least three. A word that turns the meaning around may not be the one."""
    places = range(len(known)) if len(known) > 2 else [1]
    return len(known) == len(typed) + 1 and any(
        known[place] not in _NEGATIONS and typed == known[:place] + known[place + 1 :] for place in places
    )


def _within(a: str, b: str, slips: int) -> bool:
    """A slip adds, drops or changes a letter, or swaps two neighbours."""
    if a == b or not slips or abs(len(a) - len(b)) > slips:
        return a == b
    same = next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[same:], b[same:]
    mended = (a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)
    return any(_within(x, y, slips - 1) for x, y in mended)
