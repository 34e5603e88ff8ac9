"""A judge model marks stored replies. Its prompts are the items of a dataset, which runs as any other does."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from abreast.evaluate.data import Dataset, Subject
from abreast.evaluate.definition import Definition, read_toml
from abreast.evaluate.grading import Record, after_thinking, ungraded
from abreast.evaluate.items import Item
from abreast.evaluate.queries import Failure, Outcome, Reply
from abreast.evaluate.tasks import Job, Task, fill

JUDGEMENT_TOKENS = 2048
TEMPLATE_TOKENS = 1024
"""An upper bound on what the judge's instructions and a reference answer add to a conversation."""
_RATING = (r"\[\[\s*(\d+(?:\.\d+)?)\s*\]\]", r"(?i)(?:rating|评分)\W{0,6}(\d+(?:\.\d+)?)", r"\[(\d+(?:\.\d+)?)\]")
_VERDICT = (r"(?i)\[\[?\s*((?:in)?correct)\s*\]\]?", r"(?i)(?:^|verdict)\W*((?:in)?correct)\W*\Z")


@functools.cache
def _prompts() -> dict[str, Any]:
    return read_toml(Path(__file__).with_name("judge_prompts.toml"))


def question_for(task: Task, job: Job, reply: str) -> Item:
    before, given = task.before(job), job.item.references
    turns = [*before, (task.question(job), reply)]
    reference = given[job.turn] if job.turn < len(given) else ""
    references = [*(answer for _, answer in job.item.history), *given]
    fields = {
        "question": turns[-1][0],
        "answer": reply,
        "reference": reference,
        "conversation": _transcript(turns, "Assistant A"),
        "references": _transcript(zip((asked for asked, _ in turns), references, strict=False), "Reference answer"),
        "ordinal": "second" if len(turns) == 2 else "last",
    }
    if task.definition.scoring == "judge":
        name = "verdict"
        fields["question"] = "\n\n".join(filter(None, (_transcript(before, "Assistant"), fields["question"])))
    else:
        name = ("later_turn" if before else "rating") + ("_with_reference" if reference else "")
    prompt = _prompts()[name]
    return Item({"question": fill(prompt["prompt"], fields)}, {}, "", system=fill(prompt["system"], fields))


def _transcript(turns: Iterable[tuple[str, str]], speaker: str) -> str:
    return "\n\n".join(f"### User:\n{question}\n\n### {speaker}:\n{answer}" for question, answer in turns)


def as_dataset(name: str, questions: Sequence[Item]) -> Dataset:
    definition = Definition(name, "exact", files=[name], default_max_tokens=JUDGEMENT_TOKENS)
    return Dataset(f"the judging of {name}", definition, [Subject("", [], list(questions))])


def judged(scoring: str, record: Record, judge: str, stamp: str, prompt: str, outcome: Outcome) -> Record:
    """A judgement that gives no mark leaves the reply without a score, and not with 0."""
    record = ungraded(record) | {"judge": judge}
    if isinstance(outcome, Failure):
        return record | {"error": f"The judge failed. {outcome.cause}"}
    assert isinstance(outcome, Reply)
    record |= {"judge_digest": stamp, "judgement": outcome.text}
    text = after_thinking(prompt, outcome.text)
    found = next(filter(None, (re.findall(it, text) for it in (_VERDICT if scoring == "judge" else _RATING))), [""])[-1]
    if scoring == "judge" and found:
        return record | {"prediction": found.lower(), "scores": {"accuracy": int(found.lower() == "correct")}}
    if found and 1 <= float(found) <= 10:
        return record | {"prediction": found, "scores": {"rating": float(found)}}
    return record | {"prediction": None}
