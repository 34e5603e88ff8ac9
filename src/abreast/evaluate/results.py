"""All that the reports say, made from the records alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from abreast.evaluate import comparison
from abreast.evaluate.definition import BY_JUDGE
from abreast.evaluate.grading import Record
from abreast.evaluate.scorers import texts
from abreast.evaluate.summary import Score, summarise
from abreast.evaluate.tasks import Task

_MANY = 0.25
"""From this share of the replies on, a count gets a warning."""


class Caveat(NamedTuple):
    """Why a score may say less of the model than it seems to."""

    model: str
    dataset: str
    text: str
    fix: str


class Results(NamedTuple):
    scores: list[Score]
    differences: list[comparison.Difference]
    divergences: list[comparison.Divergence]
    caveats: list[Caveat]


def results_of(records: comparison.Records) -> Results:
    return Results(
        [score for task, own in records.items() for score in summarise(task, own)],
        comparison.differences(records),
        list(comparison.divergences(records)),
        [Caveat(task.spec.name, task.data.asked, *it) for task, own in records.items() for it in _caveats(task, own)],
    )


def _caveats(task: Task, records: Sequence[Record]) -> Iterator[tuple[str, str]]:
    scoring, total = task.definition.scoring, len(records)
    if (count := sum("reply" in record["truncated"] for record in records)) >= _MANY * total:
        fix = "If they end before the answer, raise --max-out-len."
        yield f"{count} of {total} replies were truncated at the length limit.", fix
    if (count := sum("prompt" in record["truncated"] for record in records)) >= _MANY * total:
        yield f"{count} of {total} prompts were truncated to fit.", "Raise --max-seq-len, or lower --num-fewshot."
    if (count := sum(record.get("prediction", "") is None for record in records)) >= _MANY * total:
        if scoring in BY_JUDGE:
            yield (
                f"The judge gave no mark to {count} of {total} replies, which are left out.",
                "Use a stronger --judge.",
            )
        else:
            yield f"{count} of {total} replies hold no answer, and score 0.", "Read them in report.html."
    if (
        scoring == "code"
        and not task.definition.chat
        and (count := sum("```" in it.get("reply", "") for it in records))
    ):
        yield f"{count} of {total} replies hold Markdown, and not only code.", "For a chat model, use humaneval_gen."
    if scoring == "exact":
        wrong = [record for record in records if "reply" in record and not record["scores"]["accuracy"]]
        if count := sum(texts.contains(texts.without_thinking(it["reply"]), it["gold"]) for it in wrong):
            yield (
                f"{count} of {total} replies hold the right answer among other words, and score 0.",
                "To count them, add --scorer contains --reuse.",
            )
