"""Runs an evaluation. Everything is checked first; then each model loads once, and runs its unfinished items."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from abreast.core.errors import ConfigError
from abreast.core.notices import notice, progress
from abreast.evaluate import judging
from abreast.evaluate.data import Dataset
from abreast.evaluate.definition import BY_JUDGE
from abreast.evaluate.divergence import Divergences
from abreast.evaluate.folder import WorkFolder
from abreast.evaluate.grading import Record, final_reply, graded, record_of
from abreast.evaluate.hosts import Host, host_of
from abreast.evaluate.items import Item
from abreast.evaluate.model_specs import ModelSpec
from abreast.evaluate.queries import Losses, Runner
from abreast.evaluate.tasks import Job, Task, digest

_BAR: dict[str, Any] = {"unit": "item", "smoothing": 0, "miniters": 0}


def plan_tasks(specs: Sequence[ModelSpec], datasets: Sequence[Dataset], limit: int | None) -> list[Task]:
    """Downloads no weights, and calls no endpoint."""
    return [task for host in hosts_of(specs, connect=False) for task in host.tasks(datasets, limit)]


def hosts_of(specs: Sequence[ModelSpec], connect: bool) -> Iterator[Host]:
    local = [spec for spec in specs if not spec.endpoint]
    if len(local) > 1 and any(spec.config.nnodes > 1 for spec in local):
        raise ConfigError("With nnodes, the hosts join for one model. Run the command once for each, or use Ray.")
    return (host_of(spec, connect) for spec in specs)


class Evaluation:
    def __init__(
        self, specs: Sequence[ModelSpec], judge: ModelSpec | None, datasets: Sequence[Dataset], limit: int | None
    ) -> None:
        judge = judge if any(data.definition.scoring in BY_JUDGE for data in datasets) else None
        hosts = list(hosts_of([*specs, *([judge] if judge else [])], connect=True))
        self._judge = hosts.pop() if judge else None
        self._hosts = {host: host.tasks(datasets, limit) for host in hosts}
        self.tasks = [task for own in self._hosts.values() for task in own]
        self._judged = [task for task in self.tasks if task.definition.scoring in BY_JUDGE]
        self._show: Callable[[Task, Record], None] = lambda *_: None
        if self._judge:
            self._judge.tasks([judging.as_dataset("a trial", [Item({"question": "?"}, {}, "", system="?")])], None)

    def audit(self) -> None:
        """Fetches and audits every checkpoint."""
        self._identities = {host.spec.name: host.identity() for host in self._hosts}
        self._judge_identity = self._judge and self._judge.identity()

    def run(self, folder: WorkFolder, about: Mapping[str, Any], show: Callable[[Task, Record], None] | None) -> None:
        self._show = show or self._show
        judge = {"judge": {"name": self._judge.spec.name, **(self._judge_identity or {})}} if self._judge else {}
        done = folder.claim(self.tasks, self._identities, {**about, **judge})
        divergences = Divergences(self.tasks, folder.path)
        measured = {it: {job.key for job, record in folder.stored(it) if "kl" in record} for it in divergences.variants}
        divergences.reopen(done, measured)
        left = [host for host, own in self._hosts.items() if any(len(done[task]) < len(task.jobs) for task in own)]
        for host in left[1:]:
            host.check_memory(_longest(self._hosts[host]))
        if self._judge and left:
            self._judge.check_memory(_longest(self._judged) + judging.TEMPLATE_TOKENS + judging.JUDGEMENT_TOKENS)
        for host, own in self._hosts.items():
            with host.running(_longest(own)) if host in left else contextlib.nullcontext() as runner:
                for task in own:
                    self._run_task(runner, task, done[task], folder, divergences)
        divergences.discard()
        if self._judge:
            self._run_judge(self._judge, folder)

    def _run_task(
        self, runner: Runner | None, task: Task, done: Collection[Any], folder: WorkFolder, divergences: Divergences
    ) -> None:
        """Turn by turn, since a turn's prompt holds the reply before it."""
        last_turn = max(job.turn for job in task.jobs)
        label = task.data.asked if len(self._hosts) == 1 else f"{task.spec.name} on {task.data.asked}"
        with folder.appending(task) as append, progress(label, len(task.jobs), initial=len(done), **_BAR) as bar:
            _score_again(task, folder, append)
            for turn in range(last_turn + 1):
                jobs = (job for job in task.jobs if job.turn == turn and job.key not in done)
                queries = ((job, divergences.query(task, job) or task.query(job)) for job in jobs)
                for job, outcome in runner.run(queries) if runner else ():
                    record = record_of(task, job, outcome)
                    if isinstance(outcome, Losses) and outcome.likeliest is not None:
                        record |= divergences.take(task, job, outcome.likeliest)
                    append(record)
                    self._show(task, record)
                    bar.update()
                if turn < last_turn:
                    task.said = {job.key: final_reply(it).strip() for job, it in folder.stored(task) if "reply" in it}

    def _run_judge(self, judge: Host, folder: WorkFolder) -> None:
        """Only on the replies that this judge has not marked with this prompt."""
        setting = self._judge_identity, judge.spec.generation, judge.spec.max_tokens, judge.spec.default_max_tokens
        waiting: list[tuple[Task, Job, Record, Item, str]] = []
        for task in self._judged:
            for job, record in folder.stored(task):
                if "reply" in record:
                    question = judging.question_for(task, job, final_reply(record).strip())
                    if record.get("judge_digest") != (stamp := digest(setting, question.system, question.fields)):
                        waiting.append((task, job, record, question, stamp))
        if not waiting:
            return
        (marking,) = judge.tasks([judging.as_dataset("the replies", [entry[3] for entry in waiting])], None)
        with judge.running(_longest([marking])) as runner, progress("judging", len(waiting), **_BAR) as bar:
            for task, jobs in itertools.groupby(marking.jobs, lambda job: waiting[job.number][0]):
                with folder.appending(task) as append:
                    for job, outcome in runner.run((job, marking.query(job)) for job in jobs):
                        _, _, record, _, stamp = waiting[job.number]
                        scoring, prompt = task.definition.scoring, marking.prompt(job).text
                        append(record := judging.judged(scoring, record, judge.spec.name, stamp, prompt, outcome))
                        self._show(task, record)
                        bar.update()


def _longest(tasks: Sequence[Task]) -> int:
    return max(2, *(job.tokens for task in tasks for job in task.jobs))


def _score_again(task: Task, folder: WorkFolder, append: Callable[[Record], None]) -> None:
    """Stored replies may have been scored by another scorer, or by an earlier version."""
    changed = 0
    for job, record in folder.stored(task) if task.replies else ():
        if "reply" in record and (fresh := graded(task, job, record)) != record:
            changed += fresh["scores"] != record.get("scores")
            append(fresh)
    if changed:
        notice(
            f"{task.spec.name}'s stored replies to {task.data.asked} were scored again by {task.definition.scoring}, "
            f"which changed {changed} of their scores."
        )
