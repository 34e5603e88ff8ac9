"""What the command does and prints: a preview of the prompts, or a run and its reports."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from abreast import __version__
from abreast.core.errors import GenerationError
from abreast.core.notices import escaped, notice
from abreast.engine.engine import Engine
from abreast.evaluate import provenance, report
from abreast.evaluate.data import Dataset
from abreast.evaluate.folder import RESUME, WorkFolder, find_run, new_run, write_atomically
from abreast.evaluate.grading import Record
from abreast.evaluate.model_specs import ModelSpec
from abreast.evaluate.page import as_html
from abreast.evaluate.results import results_of
from abreast.evaluate.run import Evaluation, plan_tasks
from abreast.evaluate.tasks import Task
from abreast.system.writes import writing, writing_stdout

_PREVIEWED = 2


class Settings(NamedTuple):
    work_dir: Path
    reuse: str | None
    limit: int | None
    debug: bool
    output_json: Path | None
    arguments: Sequence[str]
    """The command line, after the program's name."""


def preview(
    specs: Sequence[ModelSpec], judge: ModelSpec | None, datasets: Sequence[Dataset], limit: int | None
) -> None:
    plan_tasks([judge] if judge else [], [], None)
    for task in plan_tasks(specs, datasets, limit):
        ranks = task.spec.config.world_size * task.spec.config.data_parallel_size
        longest = max(job.tokens for job in task.jobs)
        firsts = [job for job in task.jobs if not job.sample and not job.turn]
        size = f"at {task.spec.endpoint.url}" if task.spec.endpoint else f"of up to {longest} tokens"
        title = f"{task.spec.name} on {task.data.asked}: {len(firsts)} items {size}"
        title += f"{f', on {ranks} ranks' if ranks > 1 else ''}, scored by {task.definition.scoring}"
        print(f"=== {escaped(title)}")
        for job in firsts[:_PREVIEWED]:
            print(f"--- item {job.number} {job.subject.name}".rstrip())
            text, endings = task.prompt(job)
            print("\n".join(map(escaped, text.split("\n"))))
            if endings:
                print(f"--- then each of {escaped(json.dumps(endings, ensure_ascii=False))}")


def evaluate(
    specs: Sequence[ModelSpec], judge: ModelSpec | None, datasets: Sequence[Dataset], settings: Settings
) -> None:
    evaluation = Evaluation(specs, judge, datasets, settings.limit)
    tasks = evaluation.tasks
    if specs[0].config.node_rank > 0:
        Engine(specs[0].config)  # serves node 0, and exits with it
    resumed = find_run(settings.work_dir, settings.reuse)
    evaluation.audit()
    command = provenance.command_of(settings.arguments, [*specs, *([judge] if judge else [])])
    about = {"version": __version__, "command": command, "seed": specs[0].config.seed or 0, "limit": settings.limit}
    folder = WorkFolder(resumed or new_run(settings.work_dir))
    with folder.locked():
        try:
            evaluation.run(folder, about, _show if settings.debug else None)
        except KeyboardInterrupt:
            notice(f"stopped. What was finished is in {folder.path}; add --reuse to go on.")
            raise
        records = {task: folder.records(task) for task in tasks}
        results = results_of(records)
        reports = {
            "summary.csv": report.as_csv(results.scores),
            "summary.md": report.as_markdown(results),
            "summary.json": report.as_json(results.scores),
            **({"comparison.json": report.comparison_json(results)} if len(specs) > 1 else {}),
            "report.html": as_html(folder.path.resolve().name, folder.about, results, records),
        }
        for name, text in reports.items():
            write_atomically(folder.path / name, [text.encode(errors="backslashreplace")])
    if settings.output_json:
        with writing(settings.output_json, RESUME):
            settings.output_json.write_bytes((folder.path / "summary.json").read_bytes())
    with writing_stdout(RESUME):
        print(report.as_text(results), end="")
    for caveat in results.caveats:
        notice(escaped(f"{caveat.model} on {caveat.dataset}: {caveat.text}"), caveat.fix)
    notice(f"the reports are in {folder.path}: {', '.join(reports)}")
    if failed := [(task, record) for task in tasks for record in records[task] if "error" in record]:
        raise GenerationError(
            f"{len(failed)} of the items failed, and score nothing; --reuse tries them again. The first was "
            f"{_label(*failed[0])}: {failed[0][1]['error']}"
        )


def _label(task: Task, record: Record) -> str:
    return f"item {record['index']} of {task.data.asked} {record['subject']}".rstrip() + f" for {task.spec.name}"


def _show(task: Task, record: Record) -> None:
    shown = {
        key: record[key] for key in ("reply", "losses", "prediction", "gold", "result", "kl", "error") if key in record
    }
    tqdm.write(escaped(f"{_label(task, record)}: {json.dumps(shown, ensure_ascii=False)}"), sys.stderr)
