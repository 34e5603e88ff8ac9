"""What the command does and prints: a preview of the prompts, or a run and its reports."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from abreast.core.errors import GenerationError
from abreast.core.notices import notice
from abreast.engine.engine import Engine
from abreast.evaluate import report
from abreast.evaluate.data import Dataset
from abreast.evaluate.folder import RESUME, WorkFolder, find_run, new_run, write_atomically
from abreast.evaluate.grading import Record
from abreast.evaluate.model_specs import ModelSpec
from abreast.evaluate.page import as_html
from abreast.evaluate.run import Evaluation, plan_tasks
from abreast.evaluate.summary import summarise
from abreast.evaluate.tasks import Task
from abreast.system.files import writing, writing_stdout

_PREVIEWED = 2


class Settings(NamedTuple):
    work_dir: Path
    reuse: str | None
    limit: int | None
    debug: bool
    output_json: Path | None


def preview(specs: Sequence[ModelSpec], datasets: Sequence[Dataset], limit: int | None) -> None:
    for task in plan_tasks(specs, datasets, limit):
        ranks = task.spec.config.world_size * task.spec.config.data_parallel_size
        longest = max(job.tokens for job in task.jobs)
        title = f"{task.spec.name} on {task.data.asked}: {len(task.jobs)} items of up to {longest} tokens"
        print(f"=== {report.visible(title)}{f', on {ranks} ranks' if ranks > 1 else ''}")
        for job in task.jobs[:_PREVIEWED]:
            print(f"--- item {job.number} {job.subject.name}".rstrip())
            text, endings = task.prompt(job)
            print("\n".join(map(report.visible, text.split("\n"))))
            if endings:
                print(f"--- then each of {report.visible(json.dumps(endings, ensure_ascii=False))}")


def evaluate(specs: Sequence[ModelSpec], datasets: Sequence[Dataset], settings: Settings) -> None:
    tasks = plan_tasks(specs, datasets, settings.limit)
    if specs[0].config.node_rank > 0:
        Engine(specs[0].config)  # serves node 0, and exits with it
    resumed = find_run(settings.work_dir, settings.reuse)
    evaluation = Evaluation(tasks, _show if settings.debug else None)
    folder = WorkFolder(resumed or new_run(settings.work_dir))
    with folder.locked():
        try:
            evaluation.run(folder)
        except KeyboardInterrupt:
            notice(f"stopped. What was finished is in {folder.path}; add --reuse to go on.")
            raise
        records = {task: folder.records(task) for task in tasks}
        scores = [score for task in tasks for score in summarise(task, records[task])]
        reports = {
            "summary.csv": report.as_csv(scores),
            "summary.md": report.as_markdown(scores),
            "summary.json": report.as_json(scores),
            "report.html": as_html(scores, records),
        }
        for name, text in reports.items():
            write_atomically(folder.path / name, [text.encode(errors="backslashreplace")])
    if settings.output_json:
        with writing(settings.output_json, RESUME):
            settings.output_json.write_bytes((folder.path / "summary.json").read_bytes())
    with writing_stdout(RESUME):
        print(report.as_text(scores), end="")
    notice(f"the reports are in {folder.path}: {', '.join(reports)}")
    if failed := [(task, record) for task in tasks for record in records[task] if "error" in record]:
        raise GenerationError(
            f"{len(failed)} of the items failed, and score nothing; --reuse tries them again. The first was "
            f"{_label(*failed[0])}: {failed[0][1]['error']}"
        )


def _label(task: Task, record: Record) -> str:
    return f"item {record['index']} of {task.data.asked} {record['subject']}".rstrip() + f" for {task.spec.name}"


def _show(task: Task, record: Record) -> None:
    shown = {key: record[key] for key in ("reply", "losses", "prediction", "gold", "error") if key in record}
    tqdm.write(report.visible(f"{_label(task, record)}: {json.dumps(shown, ensure_ascii=False)}"), sys.stderr)
