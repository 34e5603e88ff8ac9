"""From a job's outcome to its record, and from a reply to its scores."""

import json
import re
from typing import Any

from abreast.evaluate.definition import BY_JUDGE
from abreast.evaluate.items import Item
from abreast.evaluate.queries import Failure, Losses, Outcome
from abreast.evaluate.scorers import code, instructions, letters, maths, numbers, texts
from abreast.evaluate.tasks import Job, JobKey, Task
from abreast.text.chat.formats import THINK

Record = dict[str, Any]
_GRADES = ("prediction", "scores", "result", "followed", "judge", "judge_digest", "judgement", "error")
"""The fields that follow from the reply."""


def key_of(record: Record) -> JobKey:
    return record["subject"], record["index"], record.get("sample", 0), record.get("turn", 0)


def record_of(task: Task, job: Job, outcome: Outcome) -> Record:
    record: Record = {"subject": job.subject.name, "index": job.number}
    record |= {name: place for name, place in (("sample", job.sample), ("turn", job.turn)) if place}
    record["digest"], scoring = task.digest(job), task.definition.scoring
    if scoring != "perplexity":
        text, endings = task.prompt(job)
        record |= {"prompt": text, **({"endings": endings} if endings else {}), "gold": job.item.gold}
    record["truncated"] = ["prompt"] if task.is_cut(job) else []
    if isinstance(outcome, Failure):
        return record | {"error": outcome.cause}
    if isinstance(outcome, Losses):
        losses = [total / max(count, 1) for total, count in zip(outcome.totals, outcome.counts, strict=True)]
        record |= {"losses": losses, "tokens": outcome.counts}
        return record if scoring == "perplexity" else record | _choose(scoring, job.item, outcome.totals, losses)
    record["truncated"] += ["reply"] if outcome.is_cut else []
    return graded(task, job, record | {"reply": outcome.text})


def after_thinking(prompt: str, reply: str) -> str:
    """A chat template may have opened the thinking in the prompt."""
    return texts.without_thinking(THINK.opener + reply if prompt.rstrip().endswith(THINK.opener) else reply)


def final_reply(record: Record) -> str:
    return after_thinking(record["prompt"], record["reply"])


def ungraded(record: Record) -> Record:
    return {key: value for key, value in record.items() if key not in _GRADES}


def graded(task: Task, job: Job, record: Record) -> Record:
    """A record with a reply, scored by today's rules. Code is not run twice, and a judge comes later."""
    own = task.definition
    if own.scoring in BY_JUDGE or (own.scoring == "code" and "scores" in record):
        return record
    reply = final_reply(record)
    if own.scoring == "code" and own.chat:
        reply = "\n" + code.from_chat(reply, job.item.fields["entry_point"]) if reply.strip() else ""
    return ungraded(record) | grade_reply(own.scoring, job.item, reply, own.pattern)


def _choose(scoring: str, item: Item, totals: list[float], means: list[float]) -> Record:
    def lowest(losses: list[float]) -> str:
        return list(item.options)[losses.index(min(losses))]  # a tie goes to the first

    if scoring == "whole_loss":
        return {"prediction": lowest(means), "scores": {"accuracy": int(lowest(means) == item.gold)}}
    by_length = lowest([total / max(len(text), 1) for total, text in zip(totals, item.options.values(), strict=True)])
    scores = {"acc_norm": int(by_length == item.gold), "acc": int(lowest(totals) == item.gold)}
    return {"prediction": by_length, "scores": scores}


def grade_reply(scoring: str, item: Item, reply: str, pattern: str | None = None) -> Record:
    reply = texts.without_thinking(reply)
    line = texts.first_line(reply)
    if scoring == "rouge":
        return {"prediction": line, "scores": texts.rouge(line or "", item.gold)}
    if scoring == "instructions":
        strict, loose = (instructions.followed(reply, json.loads(item.gold), it) for it in (False, True))
        values = [value for each in (strict, loose) for value in (int(all(each)), sum(each) / len(each))]
        return {"prediction": line, "scores": dict(zip(instructions.METRICS, values, strict=True)), "followed": strict}
    if scoring == "code":
        result = code.run(f"{item.fields['prompt']}{reply}\n{item.gold}")
        return {"prediction": line, "scores": {"pass@1": int(result == "passed")}, "result": result}
    found, right = _check(scoring, item, reply, pattern) if line else (None, False)
    return {"prediction": found, "scores": {"accuracy": int(right)}}


def _check(scoring: str, item: Item, reply: str, pattern: str | None) -> tuple[str | None, bool]:
    """The answer that a reply gives, and whether it is right."""
    line = texts.first_line(reply) or ""
    exact = any(texts.same_text(text, item.gold) for text in (line, reply))
    match scoring:
        case "letter":
            found = letters.letter(reply, item.options, item.fields.get("question", ""))
            return found, found == item.gold
        case "number" | "numeric":
            found, gold = numbers.answer(reply), numbers.of_gold(item.gold)
            return found, found is not None and gold is not None and numbers.same_number(found, gold)
        case "math":
            return maths.check(reply, item.gold)
        case "regex" if pattern:
            found = texts.captured(reply, pattern)
            return found, found is not None and texts.same_text(found, item.gold)
        case "regex":
            matched = re.search(item.gold, reply.strip())
            return (matched and matched[0]) or line, matched is not None
        case "contains":
            return line, exact or texts.contains(reply, item.gold)
    return line, exact
