"""Runs an evaluation. Everything is checked first; then each model loads once, and runs its unfinished items."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from abreast.core.errors import BackendError, CheckpointError, ConfigError, NotAtHand, RequestError
from abreast.core.notices import progress
from abreast.engine.engine import Engine
from abreast.engine.replicas import start_engine
from abreast.engine.request import Request
from abreast.engine.results import Footprint
from abreast.evaluate import identity
from abreast.evaluate.data import Dataset
from abreast.evaluate.folder import WorkFolder
from abreast.evaluate.grading import Record, record_of, request_for
from abreast.evaluate.model_specs import ModelSpec
from abreast.evaluate.tasks import Job, Task
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model
from abreast.runner.plan import plan_memory
from abreast.runner.select import intended_method
from abreast.runner.start import prepared

_QUEUE_FACTOR = 2
"""This many times ``max_num_seqs`` sequences are open at once for each replica."""


def plan_tasks(specs: Sequence[ModelSpec], datasets: Sequence[Dataset], limit: int | None) -> list[Task]:
    """Downloads no weights."""
    if len(specs) > 1 and any(spec.config.nnodes > 1 for spec in specs):
        raise ConfigError("With nnodes, the hosts join for one model. Run the command once for each, or use Ray.")
    tasks = []
    for spec in specs:
        try:
            model = open_model(spec.config, fetch=False)
        except NotAtHand:
            model = open_model(dataclasses.replace(spec.config, load_format="dummy"))
        except CheckpointError as error:
            raise CheckpointError(f"{error}{spec.hint}") from None
        tasks += [Task(spec, model, data, limit) for data in datasets]
    return tasks


class Evaluation:
    def __init__(self, tasks: Sequence[Task], show: Callable[[Task, Record], None] | None = None) -> None:
        """Fetches and audits every checkpoint."""
        self._tasks, self._show = tasks, show
        self._configs: dict[str, EngineConfig] = {}
        self._identities = {}
        for name, group in itertools.groupby(tasks, lambda task: task.spec.name):
            own = list(group)
            config = own[0].spec.config
            model = open_model(config)
            method = intended_method(config, model.program, model.source)
            self._identities[name] = identity.of_files(config, model) | identity.of_arithmetic(config, method)
            # An explicit max_model_len is refused if it does not fit. The default would shrink to suit the machine.
            longest = max(2, *(job.tokens for task in own for job in task.jobs))
            self._configs[name] = dataclasses.replace(config, max_model_len=longest)

    def run(self, folder: WorkFolder) -> None:
        done = folder.claim(self._tasks, self._identities)
        left = {task.spec.name: None for task in self._tasks if len(done[task]) < len(task.jobs)}
        for name in list(left)[1:]:
            with prepared(self._configs[name], for_chat=False) as (_, backend, needs):
                self._confirm(name, backend.info.method)
                plan_memory(self._configs[name], needs)
                backend.close()
        for name, config in self._configs.items():
            with contextlib.closing(start_engine(config)) if name in left else contextlib.nullcontext() as engine:
                if engine:
                    self._confirm(name, engine.executor.info.method)
                for task in self._tasks:
                    if task.spec.name == name:
                        self._run_task(engine, task, done[task], folder)

    def _confirm(self, name: str, method: str) -> None:
        """Checks the recorded arithmetic, since a backend may have fallen back, or run on other machines."""
        recorded = self._identities[name]["arithmetic"]
        found = identity.of_arithmetic(self._configs[name], method)["arithmetic"]
        if found != recorded:
            on_torch, device = method.startswith("torch"), method.split()[-1]
            named = f"--backend torch --device {device}" if on_torch else "--dtype float32"
            raise BackendError(
                f"{name} started as {found!r}, but its results would be recorded as {recorded!r}. Fix what a notice "
                f"above names, if one does. Or add {named}, and leave out --reuse."
            )

    def _run_task(self, engine: Engine | None, task: Task, done: Collection[Any], folder: WorkFolder) -> None:
        jobs = [job for job in task.jobs if job.key not in done]
        style: dict[str, Any] = {"initial": len(done), "unit": "item", "smoothing": 0, "miniters": 0}
        with folder.appending(task) as append, progress(task.data.asked, len(task.jobs), **style) as bar:
            for job, outcome in _outcomes(engine, task, jobs) if engine else ():
                append(record := record_of(task, job, outcome))
                if self._show:
                    self._show(task, record)
                bar.update()


def _outcomes(engine: Engine, task: Task, jobs: Sequence[Job]) -> Iterator[tuple[Job, Request | str]]:
    """Yields jobs as they finish. Enough are open to fill every step, and few enough to fit in the memory plan."""
    open_jobs: dict[Request, tuple[Job, int]] = {}
    finished: deque[Request] = deque()
    sequences, used, limit = 0, 0, _QUEUE_FACTOR * engine.config.max_num_seqs * engine.config.data_parallel_size

    def take() -> tuple[Job, Request]:
        nonlocal sequences, used
        engine.wait(lambda: finished)
        request = finished.popleft()
        if request.error and engine.executor.fault:
            raise BackendError(f"{request.error} What was finished is kept: add --reuse to go on.")
        job, size = open_jobs.pop(request)
        sequences, used = sequences - request.width, used - size
        return job, request

    for job in jobs:
        try:
            request = request_for(engine, task, job)
        except RequestError as error:
            yield job, str(error)
            continue
        size = request.width * sum(Footprint.of(request.prompt_length, request.params, job.tokens)[:2])
        while open_jobs and (sequences >= limit or used + size > engine.plan.results):
            yield take()
        request.on_finish = finished.append
        open_jobs[request], sequences, used = (job, size), sequences + request.width, used + size
        engine.submit(request)
    while open_jobs:
        yield take()
