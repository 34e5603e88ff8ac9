"""Where a model runs: on an engine of this process, or behind an endpoint."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from abreast.core.errors import BackendError, CheckpointError, ConfigError, WeightsNotReady
from abreast.core.notices import logger, notice
from abreast.engine.replicas import start_engine
from abreast.evaluate import identity
from abreast.evaluate.data import Dataset
from abreast.evaluate.endpoints.endpoint import Endpoint
from abreast.evaluate.endpoints.task import EndpointTask
from abreast.evaluate.engine_runner import EngineRunner
from abreast.evaluate.local_task import LocalTask
from abreast.evaluate.model_specs import ModelSpec
from abreast.evaluate.queries import Runner
from abreast.evaluate.tasks import Task
from abreast.options.config import EngineConfig
from abreast.runner.model import Model, open_model
from abreast.runner.planner import plan_memory
from abreast.runner.select import intended_method
from abreast.runner.start import prepared


class LocalHost:
    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self._arithmetic, self._context = spec, "", 0

    def _look(self) -> Model:
        """Downloads no weights."""
        try:
            return open_model(self.spec.config, fetch=False)
        except WeightsNotReady:
            return open_model(dataclasses.replace(self.spec.config, load_format="dummy"))
        except CheckpointError as error:
            raise CheckpointError(f"{error}{self.spec.hint}") from None

    def tasks(self, datasets: Sequence[Dataset], limit: int | None) -> list[Task]:
        model = self._look()
        if unfit := model.unfit_for("generate"):
            raise ConfigError(unfit)
        self._context = min(model.program.context, self.spec.config.max_model_len or model.program.context)
        return [LocalTask(self.spec, model, data, limit) for data in datasets]

    def identity(self) -> dict[str, Any]:
        config = self.spec.config
        model = open_model(config)
        arithmetic = identity.of_arithmetic(config, intended_method(config, model.program, model.source))
        self._arithmetic = arithmetic["arithmetic"]
        return identity.of_files(config, model) | arithmetic

    def _config(self, longest: int) -> EngineConfig:
        """An explicit max_model_len is refused if it does not fit. The default would shrink to suit the machine."""
        return dataclasses.replace(self.spec.config, max_model_len=min(longest, self._context))

    def check_memory(self, longest: int) -> None:
        """The plan is printed when the model loads, and not here too."""
        with prepared(config := self._config(longest), for_chat=False) as (_, backend, needs), _without_plans():
            self._confirm(backend.info.method)
            plan_memory(config, needs)
            backend.close()

    @contextlib.contextmanager
    def running(self, longest: int) -> Iterator[Runner]:
        with contextlib.closing(start_engine(self._config(longest))) as engine:
            self._confirm(engine.executor.info.method)
            yield EngineRunner(engine)

    def _confirm(self, method: str) -> None:
        """Checks the recorded arithmetic, since a backend may have fallen back, or run on other machines."""
        found = identity.of_arithmetic(self.spec.config, method)["arithmetic"]
        if found != self._arithmetic:
            on_torch, device = method.startswith("torch"), method.split()[-1]
            named = f"--backend torch --device {device}" if on_torch else "--dtype float32"
            raise BackendError(
                f"{self.spec.name} started as {found!r}, but its results would be recorded as {self._arithmetic!r}. "
                f"Fix what a notice above names, if one does. Or add {named}, and leave out --reuse."
            )


@contextlib.contextmanager
def _without_plans() -> Iterator[None]:
    def is_other(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("memory plan for")

    logger.filters.insert(0, is_other)  # before the filter that would remember the plan as shown
    try:
        yield
    finally:
        logger.removeFilter(is_other)


class RemoteHost:
    def __init__(self, spec: ModelSpec, endpoint: Endpoint) -> None:
        self.spec, self._endpoint = spec, endpoint

    def tasks(self, datasets: Sequence[Dataset], limit: int | None) -> list[Task]:
        tasks: list[Task] = []
        for data in datasets:
            if data.definition.scoring == "perplexity" and not self._endpoint.connected:
                notice(f"a dry run calls no endpoint, so it cannot cut {data.asked} into windows for {self.spec.name}.")
            else:
                tasks.append(EndpointTask(self.spec, self._endpoint, data, limit))
        return tasks

    def identity(self) -> dict[str, Any]:
        return {"endpoint": self._endpoint.settings.url, "model": self._endpoint.model, "root": self._endpoint.root}

    def check_memory(self, longest: int) -> None:
        """The server's memory is its own affair."""

    def running(self, longest: int) -> contextlib.AbstractContextManager[Runner]:
        return contextlib.nullcontext(self._endpoint)


Host = LocalHost | RemoteHost


def host_of(spec: ModelSpec, connect: bool) -> Host:
    if spec.endpoint is None:
        return LocalHost(spec)
    endpoint = Endpoint(spec.endpoint)
    if connect:
        endpoint.connect()
    return RemoteHost(spec, endpoint)
