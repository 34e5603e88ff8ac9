"""Makes the rows of a long-context test: one number is hidden in filler text, at depths from its start to its end."""

import random

from abreast.evaluate.tables import Row

_DEPTHS = 20
_RESERVED = 192
"""Tokens for the instructions, a chat template and the reply."""
# Each word is one token in the usual vocabularies, so every model gets the same text and no tokenizer is needed.
_SLOTS = (
    "The",
    "old young tall quiet busy happy tired small",
    "man woman child teacher farmer doctor driver student",
    "saw found painted carried sold bought moved opened",
    "a",
    "red green blue white heavy wooden broken new",
    "box door chair table boat book basket window",
    "near behind inside beside",
    "the",
    "river school market station garden bridge church farm",
)
_NAMES = "amber cedar delta ember falcon harbor island juniper lantern meadow"


def rows(tokens: int) -> list[Row]:
    """The first few depths are spread over the whole text, so that ``--limit`` leaves a fair sample."""
    rng, slots, made = random.Random(tokens), [words.split() for words in _SLOTS], []
    count = max(1, (tokens - _RESERVED) // (len(slots) + 1))
    for number in range(_DEPTHS):
        sentences = [" ".join(words[int(rng.random() * len(words))] for words in slots) + "." for _ in range(count)]
        name, secret = _NAMES.split()[number % 10], str(1_000_000 + int(rng.random() * 9_000_000))
        depth = (10 + 7 * number) % _DEPTHS / (_DEPTHS - 1)
        sentences.insert(round(depth * count), f"The secret number of {name} is {secret}.")
        cells = {"context": " ".join(sentences), "name": name, "depth": f"{depth:.0%}", "answer": secret}
        made.append(Row(f"the needle test of {tokens} tokens", cells))
    return made
