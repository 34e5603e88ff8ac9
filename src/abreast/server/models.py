"""The models that the operator has named. A request can only choose among them."""

import contextlib
import functools
from collections.abc import Sequence

from abreast.engine.async_llm import AsyncLLM
from abreast.engine.engine import Engine
from abreast.engine.replicas import start_engine
from abreast.runner.pooler import Task
from abreast.runner.shared_plan import SharedPlan
from abreast.server.budget import Budget
from abreast.server.errors import ApiError
from abreast.server.residency import Residency
from abreast.server.served import ServedModel
from abreast.server.service import Service, before_plan, no_such_model

_EXAMPLES = {
    "generate": "smollm2",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


class Models:
    def __init__(self, services: Sequence[Service], residency: Residency | None = None) -> None:
        self.services, self.first, self._residency = services, services[0], residency

    def find(self, name: str | None, task: Task | None = None) -> Service:
        """Without a name, the first that can do the task."""
        able = [it for it in self.services if task in (None, it.engine.model.task)]
        named = [it for it in self.services if name in it.names] or [
            it for it in self.services if it.answers_to(name or "")
        ]
        if name and not named:
            raise no_such_model(name, able or self.services)
        service = (named or able or self.services)[0]
        if task and (unfit := service.engine.model.unfit_for(task)):
            fix = f"Add one to the command, as in `abreast serve MODEL {_EXAMPLES[task]}`."
            raise ApiError(f"{unfit} {f'Here that is {able[0].names[0]!r}.' if able else fix}", "model")
        return service

    def is_loaded(self, service: Service) -> bool:
        return self._residency is None or service in self._residency.loaded


def start_models(served: Sequence[ServedModel], stack: contextlib.ExitStack) -> Models:
    """Each has run its worst-case step. Closing the stack stops them."""
    services: list[Service] = []

    def add(engine: Engine, model: ServedModel) -> None:
        llm = stack.enter_context(contextlib.closing(AsyncLLM._over(engine)))
        services.append(Service(llm, model.config, model.names, beside=next(iter(services), None)))

    if len(served) == 1:
        engine = start_engine(served[0].options, before_plan=before_plan)
        with contextlib.ExitStack() as failing:
            failing.callback(engine.close)
            engine.check_worst_step()
            failing.pop_all()
        add(engine, served[0])
        return Models(services)
    plan = SharedPlan([model.options for model in served], before_plan)
    for model, member in zip(served, plan.members, strict=True):
        add(Engine(member.config, started=(member.model, member.executor, member.plan)), model)
    residency = Residency(plan, dict(zip(services, plan.members, strict=True)))
    budget = Budget(plan.requests, served[0].options.max_memory)
    for service in services:
        service.budget = budget
        service.load = None if plan.all_fit else functools.partial(residency.load, service)
    residency.try_each()
    return Models(services, residency)
