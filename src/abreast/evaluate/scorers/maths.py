"""Whether two mathematical answers are equivalent, by Math-Verify. Its time limits work on the main thread only."""

from abreast.evaluate.extras import need
from abreast.evaluate.scorers import numbers, texts


def check(reply: str, gold: str) -> tuple[str | None, bool]:
    """The answer that the reply gives, and whether it is right."""
    library = need("math_verify", "Comparing mathematical answers")
    found, box = library.parse(reply), numbers.boxed(reply)
    if box is not None and "".join(box.split()) == "".join(gold.split()):  # also where the library cannot read it
        return box, True
    expected = library.parse(gold if numbers.boxed(gold) or gold.startswith("$") else f"\\boxed{{{gold}}}")
    if not found:
        return box, texts.same_text(reply, gold)
    return str(found[-1]), bool(library.verify(expected, found))
