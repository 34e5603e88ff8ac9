"""An evaluation: all that can be refused is refused first, and then each model loads once and does what is left."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from abreast.core.errors import BackendError, CheckpointError, ConfigError, NotAtHand, RequestError
from abreast.core.notices import progress
from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.engine.results import Footprint
from abreast.evaluate.data import DataSet
from abreast.evaluate.entrants import Entrant
from abreast.evaluate.folder import WorkFolder
from abreast.evaluate.marking import Record, record_of, request_for
from abreast.evaluate.tasks import Job, Task, digest
from abreast.options.config import EngineConfig
from abreast.runner.model import Model, open_model
from abreast.runner.plan import plan_memory
from abreast.runner.select import intended_method
from abreast.runner.start import prepared
from abreast.system.files import read_json

_ROUNDS_AHEAD = 2
"""Times the seats: how many sequences are open at once."""


def plan_tasks(entrants: Sequence[Entrant], data_sets: Sequence[DataSet], limit: int | None) -> list[Task]:
    """Downloads no weights."""
    if len(entrants) > 1 and any(entrant.config.nnodes > 1 for entrant in entrants):
        raise ConfigError("With nnodes, the hosts join for one model. Run the command once for each, or use Ray.")
    tasks = []
    for entrant in entrants:
        try:
            model = open_model(entrant.config, fetch=False)
        except NotAtHand:
            model = open_model(dataclasses.replace(entrant.config, load_format="dummy"))
        except CheckpointError as error:
            raise CheckpointError(f"{error}{entrant.hint}") from None
        tasks += [Task(entrant, model, data, limit) for data in data_sets]
    return tasks


def identity(config: EngineConfig, model: Model) -> dict[str, Any]:
    """What changes a model's numbers. Threads, ranks, memory and batching do not, and so may differ on a resume."""
    assert model.tokenizer is not None
    return {
        "checkpoint": model.source.fingerprint(),
        "architecture": digest(_settings(model, config)),
        "tokenizer": digest(sorted(model.tokenizer.get_vocab().items()), model.tokenizer.encode(""), sorted(model.eos)),
        "arithmetic": _arithmetic(intended_method(config, model.program, model.source), config),
        "tp_compress": config.tp_compress if config.tensor_parallel_size > 1 else "none",
    }


def _arithmetic(method: str, config: EngineConfig) -> str:
    return f"{method}, dtype {config.dtype}" if method.startswith("torch") else method


def _settings(model: Model, config: EngineConfig) -> dict[str, Any]:
    """From the file, since the program's form may change between versions."""
    return read_json(model.folder / "config.json") | dict(config.hf_overrides or {})


class Evaluation:
    def __init__(self, tasks: Sequence[Task], show: Callable[[Task, Record], None] | None = None) -> None:
        """Fetches and audits every checkpoint."""
        self._tasks, self._show = tasks, show
        self._configs: dict[str, EngineConfig] = {}
        self._identities = {}
        for name, group in itertools.groupby(tasks, lambda task: task.entrant.name):
            own = list(group)
            config = own[0].entrant.config
            self._identities[name] = identity(config, open_model(config))
            # Asked for by name, the context is refused if it does not fit, and never shortened to suit the machine.
            longest = max(2, *(job.tokens for task in own for job in task.jobs))
            self._configs[name] = dataclasses.replace(config, max_model_len=longest)

    def run(self, folder: WorkFolder) -> None:
        done = folder.claim(self._tasks, self._identities)
        left = {task.entrant.name: None for task in self._tasks if len(done[task]) < len(task.jobs)}
        for name in list(left)[1:]:
            with prepared(self._configs[name], for_chat=False) as (_, backend, needs):
                self._confirm(name, backend.method)
                plan_memory(self._configs[name], needs)
                backend.close()
        for name, config in self._configs.items():
            with contextlib.closing(Engine(config)) if name in left else contextlib.nullcontext() as engine:
                if engine:
                    self._confirm(name, engine.executor.info.method)
                for task in self._tasks:
                    if task.entrant.name == name:
                        self._run_task(engine, task, done[task], folder)

    def _confirm(self, name: str, method: str) -> None:
        """A backend may have fallen back, and ranks may lie on other machines than this."""
        recorded, found = self._identities[name]["arithmetic"], _arithmetic(method, self._configs[name])
        if found != recorded:
            on_torch, device = method.startswith("torch"), method.split()[-1]
            named = f"--backend torch --device {device}" if on_torch else "--dtype float32"
            raise BackendError(
                f"{name} started as {found!r}, but its results would be recorded as {recorded!r}. Mend what a notice "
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
    """As they finish. Enough are open to fill every step, and few enough to fit in the memory plan."""
    open_jobs: dict[Request, tuple[Job, int]] = {}
    finished: deque[Request] = deque()
    seats = room = 0

    def take() -> tuple[Job, Request]:
        nonlocal seats, room
        engine.wait(lambda: finished)
        request = finished.popleft()
        if request.error and engine.executor.fault:
            raise BackendError(f"{request.error} What was finished is kept: add --reuse to go on.")
        job, size = open_jobs.pop(request)
        seats, room = seats - request.width, room - size
        return job, request

    for job in jobs:
        try:
            request = request_for(engine, task, job)
        except RequestError as error:
            yield job, str(error)
            continue
        size = request.width * sum(Footprint.of(request.prompt_length, request.params, job.tokens)[:2])
        while open_jobs and (seats >= _ROUNDS_AHEAD * engine.config.max_num_seqs or room + size > engine.plan.results):
            yield take()
        request.on_finish = finished.append
        open_jobs[request], seats, room = (job, size), seats + request.width, room + size
        engine.submit(request)
    while open_jobs:
        yield take()
