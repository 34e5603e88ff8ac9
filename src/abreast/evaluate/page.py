"""The report as one HTML page. It fetches nothing, runs only its own script, and the template escapes every value."""

import base64
import hashlib
import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from abreast.evaluate import metrics, report
from abreast.evaluate.comparison import Difference, Flip, Records
from abreast.evaluate.definition import BY_JUDGE
from abreast.evaluate.grading import Record
from abreast.evaluate.results import Results
from abreast.evaluate.summary import Score
from abreast.evaluate.tasks import Job, Task, digest

MAX_ANSWERS = 2000
"""The wrong answers shown for one model and dataset, divided among the subjects."""
MAX_FLIPS = 100
"""The items shown of those gained, and of those lost."""
_KEPT_AT_ENDS = 2000
_POOR_ROUGE, _POOR_RATING = 0.25, 6


class Answer(NamedTuple):
    label: str
    verdict: str | None
    """None if it is right."""
    question: str
    options: list[tuple[str, str, str]]
    """Each one's letter, text and loss."""
    notes: list[tuple[str, str, str]]
    """Each one's label, text and style."""
    record: Record


def _short(text: str) -> str:
    return text if len(text) <= 2 * _KEPT_AT_ENDS else f"{text[:_KEPT_AT_ENDS]}\n[…]\n{text[-_KEPT_AT_ENDS:]}"


def _verdict(task: Task, record: Record) -> str | None:
    if "error" in record:
        return "failed"
    if record.get("prediction", "") is None:
        return "not marked" if task.definition.scoring in BY_JUDGE else "unparsed"
    if "scores" not in record:
        return None
    value = record["scores"][task.definition.metrics[0]]
    if task.definition.scoring == "rouge":
        return f"rouge1 {100 * value:.0f}" if value < _POOR_ROUGE else None
    if task.definition.scoring == "rating":
        return f"rated {value:g}" if value < _POOR_RATING else None
    return None if value else "wrong"


def _notes(task: Task, job: Job, record: Record, style: str) -> list[tuple[str, str, str]]:
    scoring = task.definition.scoring
    if scoring == "instructions":
        checked = zip(json.loads(job.item.gold), record.get("followed", ()), strict=False)
        return [("Not followed", f"{name} {given or ''}", "bad") for (name, given), kept in checked if not kept]
    if scoring == "code":
        return [("Tests", record.get("result", ""), style)]
    given = "" if scoring in (*BY_JUDGE, "contains") else record.get("prediction")
    judgement = "Judge (model-labelled)", record.get("judgement", ""), ""
    return [("Given", given or "", style), ("Right", record.get("gold", ""), "good"), judgement]


def _answer(task: Task, job: Job, record: Record) -> Answer:
    verdict = _verdict(task, record)
    if task.definition.scoring == "perplexity":
        return Answer(f"Window {job.number}", verdict, "", [], [], record)
    label = f"Item {job.number}" + (f", sample {job.sample}" if task.definition.samples > 1 else "")
    label += f", turn {job.turn + 1}" if job.item.follow_ups else ""
    label += f", needle at {job.item.fields['depth']}" if task.definition.reader == "needle" else ""
    losses = [f"{loss:.4f}" for loss in record.get("losses", ())]
    options = [(*option, loss) for option, loss in zip(job.item.options.items(), losses, strict=False)]
    notes = [note for note in _notes(task, job, record, "bad" if verdict else "good") if note[1]]
    return Answer(label, verdict, _short(task.question(job)), options, notes, record)


def _anchor(*names: str) -> str:
    return f"a{digest(names)}"


def _breakable(name: str) -> Markup:
    """A long name breaks after an underscore, and not within a word."""
    return Markup("_<wbr>").join(name.split("_"))


def _wording(metric: str) -> str:
    """What the answers are called that the page lists."""
    return {"rating": "poor", "rouge1": "poor", "perplexity": "failed"}.get(metric, "wrong")


def _wrong(task: Task, records: Sequence[Record]) -> dict[str, Any]:
    subjects, share = [], max(1, MAX_ANSWERS // len(task.data.subjects))
    for name, group in itertools.groupby(zip(task.jobs, records, strict=True), lambda entry: entry[0].subject.name):
        if wrong := [(job, record) for job, record in group if _verdict(task, record)]:
            subjects.append((name, len(wrong), [_answer(task, *entry) for entry in wrong[:share]]))
    names = {"model": task.spec.name, "dataset": task.data.asked, "metric": task.definition.metrics[0]}
    return names | {"total": len(records), "subjects": subjects}


def _flipped(difference: Difference, records: Records) -> list[dict[str, Any]]:
    """The items gained and the items lost, each with the answers of the baseline and of the model."""
    tasks = {task.spec.name: task for task in records if task.data.asked == difference.dataset}
    sides: list[tuple[Task, dict[Flip, list[tuple[Job, Record]]]]] = []
    for task in (tasks[difference.baseline], tasks[difference.model]):
        sides.append((task, {}))
        for job, record in zip(task.jobs, records[task], strict=True):
            sides[-1][1].setdefault(Flip(*job.key[:2]), []).append((job, record))

    def shown(flip: Flip, gained: bool) -> list[tuple[str, Answer]]:
        """Of several samples or turns, the one that shows the change most."""
        pairs = zip(sides[0][1][flip], sides[1][1][flip], strict=True)
        main = sides[0][0].definition.metrics[0]

        def change(pair: tuple[tuple[Job, Record], ...]) -> float:
            before, after = (record.get("scores", {}).get(main, 0) for _, record in pair)
            return float(after - before if gained else before - after)

        return [
            (task.spec.name, _answer(task, *it)) for (task, _), it in zip(sides, max(pairs, key=change), strict=True)
        ]

    return [
        {
            "name": name,
            "count": len(flips),
            "shown": [(it.subject, shown(it, name == "gained")) for it in flips[:MAX_FLIPS]],
        }
        for name, flips in (("lost", difference.lost), ("gained", difference.gained))
        if flips and difference.metric == sides[0][0].definition.metrics[0]
    ]


def _charts(scores: Sequence[Score]) -> list[dict[str, Any]]:
    """One for each overall score. Percentages share a scale, and a perplexity has its own."""
    charts: dict[tuple[str, str], list[Score]] = {}
    for score in scores:
        if score.level == "overall":
            charts.setdefault((score.label, score.metric), []).append(score)

    def top(metric: str, own: list[Score]) -> float:
        if metric == "perplexity":
            return max(score.high or score.value or 1 for score in own)
        return 100 if metrics.is_percentage(metric) else 10

    return [{"label": it[0], "metric": it[1], "scores": own, "top": top(it[1], own)} for it, own in charts.items()]


def _subject_rows(scores: Sequence[Score], level: str) -> list[dict[str, Any]]:
    """By each dataset's main metric, the weakest first. A dataset without subjects is one row."""
    main = {score.dataset: score.metric for score in reversed(scores)}
    divided = {score.dataset for score in scores if score.level == "subject"}
    rows: dict[tuple[str, str], dict[str, Score]] = {}
    for score in scores:
        whole = level == "subject" and not score.part and score.dataset not in divided
        if score.metric == main[score.dataset] and (score.level == level or whole):
            rows.setdefault((score.dataset, score.part), {})[score.model] = score
    made = [
        {"dataset": dataset, "part": part, "metric": main[dataset], "scores": own}
        | {"strength": statistics.fmean(map(_strength, own.values()))}
        for (dataset, part), own in rows.items()
    ]
    return sorted(made, key=lambda row: row["strength"])


def _strength(score: Score) -> float:
    """For sorting. A rating is scaled to the percentages, and a perplexity, which is on no such scale, comes last."""
    if score.value is None:
        return -1
    return (
        100 + 100 / score.value
        if score.metric == "perplexity"
        else score.value * (10 if score.metric == "rating" else 1)
    )


def as_html(name: str, about: Mapping[str, Any], results: Results, records: Records) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"figure": report.figure, "short": _short, "strength": _strength, "breakable": _breakable}
    environment.globals |= {"anchor": _anchor, "span": report.span, "wording": _wording}
    page, script = (Path(__file__).with_name(it).read_text(encoding="utf-8") for it in ("page.html", "page.js"))
    wrong = [entry for task, own in records.items() if (entry := _wrong(task, own))["subjects"]]
    return environment.from_string(page).render(
        name=name,
        about=about,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        models=list(report.by_model(results.scores)),
        charts=_charts(results.scores),
        caveats=results.caveats,
        pairs=list(dict.fromkeys((it.model, it.baseline) for it in results.differences)),
        differences=[(it, report.difference_cells(it), _flipped(it, records)) for it in results.differences],
        divergences=[(it, report.divergence_cells(it)) for it in results.divergences],
        subjects=_subject_rows(results.scores, "subject"),
        groups=_subject_rows(results.scores, "group"),
        wrong=wrong,
        wrong_counts={(it["model"], it["dataset"], part): count for it in wrong for part, count, _ in it["subjects"]},
    )
