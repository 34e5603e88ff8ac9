"""From a job to the engine's request, and from the finished request to the item's record."""

from typing import Any

from abreast.engine import calls
from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.engine.scoring import ScoreRequest, score_request
from abreast.evaluate import answers
from abreast.evaluate.data import Item
from abreast.evaluate.tasks import Job, Task
from abreast.text import reasoning

Record = dict[str, Any]


def request_for(engine: Engine, task: Task, job: Job) -> Request:
    if task.definition.scoring == "perplexity":
        ids = task.window(job)
        return score_request(engine, ids[:1], [ids[1:]], include_context=True)
    text, endings = task.prompt(job)
    if endings:
        return score_request(engine, text, endings, include_context=task.definition.scoring == "whole_loss")
    return calls.prepare(engine, [task.encode(text)], task.params(job))[0][0]


def record_of(task: Task, job: Job, outcome: Request | str) -> Record:
    """``outcome`` is the reason, if the request was refused."""
    record: Record = {"subject": job.subject.name, "index": job.number, "digest": task.digest(job)}
    scoring = task.definition.scoring
    if scoring != "perplexity":
        text, endings = task.prompt(job)
        record |= {"prompt": text, **({"endings": endings} if endings else {}), "gold": job.item.gold}
    record["truncated"] = ["prompt"] if task.is_cut(job) else []
    if isinstance(outcome, str) or outcome.error:
        return record | {"error": outcome if isinstance(outcome, str) else outcome.error}
    if isinstance(outcome, ScoreRequest):
        scores = outcome.scores()
        totals, counts = [-score.logprob for score in scores], [len(score.logprobs) for score in scores]
        losses = [total / max(count, 1) for total, count in zip(totals, counts, strict=True)]
        record |= {"losses": losses, "tokens": counts}
        return record if scoring == "perplexity" else record | _choose(scoring, job.item, totals, losses)
    (reply,) = outcome.output().outputs
    record["truncated"] += ["reply"] if reply.finish_reason == "length" else []
    opened = reasoning.OPENER if reasoning.is_open(record["prompt"]) else ""  # a chat template may open the block
    return record | {"reply": reply.text} | grade_reply(scoring, job.item, opened + reply.text)


def _choose(scoring: str, item: Item, totals: list[float], means: list[float]) -> Record:
    def lowest(losses: list[float]) -> str:
        return list(item.options)[losses.index(min(losses))]  # a tie goes to the first

    if scoring == "whole_loss":
        return {"prediction": lowest(means), "scores": {"accuracy": int(lowest(means) == item.gold)}}
    by_length = lowest([total / max(len(text), 1) for total, text in zip(totals, item.options.values(), strict=True)])
    scores = {"acc_norm": int(by_length == item.gold), "acc": int(lowest(totals) == item.gold)}
    return {"prediction": by_length, "scores": scores}


def grade_reply(scoring: str, item: Item, reply: str) -> Record:
    reply = answers.without_thinking(reply)
    if scoring == "letter":
        found = answers.letter(reply, item.options)
        right = found == item.gold
    elif scoring == "number":
        found = answers.last_number(reply)
        right = found is not None and answers.same_number(found, item.gold)
    else:
        found = answers.first_line(reply)
        if scoring == "rouge":
            return {"prediction": found, "scores": answers.rouge(found or "", item.gold)}
        right = found is not None and any(answers.same_text(text, item.gold) for text in (found, reply))
    return {"prediction": found, "scores": {"accuracy": int(right)}}
