"""One model of the server: its engine, its names, and the limits on open requests."""

import asyncio
import contextlib
import itertools
import os
import reprlib
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import BackendError, RequestError, brief
from abreast.core.notices import logger
from abreast.core.sizes import MIB, ceil_div
from abreast.engine.async_llm import AsyncLLM
from abreast.engine.replicas import schedulers_of
from abreast.engine.request import Request
from abreast.options.names import SHORT_NAMES, full_name
from abreast.runner.adapters import Adapter
from abreast.runner.model import Model
from abreast.scheduler.sequence import Flow
from abreast.server.adapters import ServedAdapter
from abreast.server.budget import SETTLE_SECONDS, Budget
from abreast.server.errors import ApiError, from_refusal
from abreast.server.extra_fields import ExtraFields
from abreast.server.metrics import Metrics
from abreast.server.protocol import ModelBody, Sampled
from abreast.server.sampling import FIELDS, sampling_params
from abreast.server.settings import ServerConfig
from abreast.server.threads import in_thread
from abreast.system import allocator
from abreast.system.reservations import account
from abreast.text.grammar import read_vocabulary

T = TypeVar("T")
_MOST_LISTED = 16
_REQUEST_BYTES = 256 * MIB
_CACHED_WORDS = 256
_INPUTS_A_PLACE = 64


def before_plan(model: Model) -> int:
    """Loads what would otherwise come with the first requests. Returns the room that requests would like."""
    if model.tokenizer is not None:
        model.tokenizer.limit_cache(_CACHED_WORDS)
    if model.tokenizer is not None and model.task == "generate":
        with contextlib.suppress(RequestError):
            read_vocabulary(model.tokenizer, model.sampleable, model.eos)
    allocator.trim()
    return _REQUEST_BYTES


class Service:
    def __init__(
        self, llm: AsyncLLM, config: ServerConfig, names: Sequence[str], beside: "Service | None" = None
    ) -> None:
        """It shares the queue and the page of metrics with the service that it is ``beside``."""
        self.llm, self.config, self.names = llm, config, names
        self.engine, self.engine_thread = llm._engine, llm._thread
        self._aliases = set() if config.served_model_name else _aliases(self.engine.config.model)
        self.limit_batches()
        self.adapters = {
            name: ServedAdapter(self.engine.model.adapters.named[name], path, parent or names[0])
            for name, path, parent in self.engine.config.lora_modules or ()
        }
        others = beside.metrics if beside else None
        self.metrics: Metrics = Metrics(self.engine, names[0], not config.disable_log_stats, others)
        self.engine_thread.on_step = self._after_step
        self.budget = Budget(self.engine.plan.results, self.engine.config.max_memory)
        self.load: Callable[[], Awaitable[None]] | None = None
        """For a model that loads on demand. It stays until the caller next yields to the event loop."""
        self.last_used = 0.0
        self._all: list[Service] = beside._all if beside else []
        self._all.append(self)
        self.writing: asyncio.Lock = beside.writing if beside else asyncio.Lock()
        """Large replies take turns to format a piece, so that the event loop never has more than one to do."""
        self._started: set[Request] = set()
        self._preparing, self._ended_grammar = 0, 0.0
        self.extra_fields = ExtraFields()

    def limit_batches(self) -> None:
        for scheduler in schedulers_of(self.engine):
            scheduler.most_owners = self.config.dyn_max_batch_size

    @property
    def is_idle(self) -> bool:
        """A reply that only waits for its client no longer needs the model."""
        return not (self._started or self.engine.busy)

    def answers_to(self, name: str) -> bool:
        """Ollama's clients add a tag to a name that has none."""
        spellings = name, name.removesuffix(":latest")
        return any(it in self.names or it in self.adapters or it.lower() in self._aliases for it in spellings)

    def _after_step(self, began: float, changed: Sequence[Request]) -> None:
        self.last_used = began
        self.metrics.after_step(began, changed)
        self._started.difference_update([request for request in changed if request.finished])
        has_grammar = any(request.params.structured_outputs for request in changed)
        if has_grammar and began > self._ended_grammar + SETTLE_SECONDS and self.budget.is_near_ceiling():
            self._ended_grammar = began
            self.engine.end_costliest_grammar()

    def adapter_of(self, name: str | None) -> Adapter | None:
        served = self.adapters.get(name or "") or self.adapters.get((name or "").removesuffix(":latest"))
        return served.adapter if served else None

    def check(self, body: ModelBody, known: Collection[str] = ()) -> tuple[str, Adapter | None]:
        """Returns the model's name and adapter."""
        if body.model and not self.answers_to(body.model):
            raise no_such_model(body.model, [self])
        self.extra_fields.check({name: it for name, it in (body.model_extra or {}).items() if name not in known})
        return body.model or self.names[0], self.adapter_of(body.model)

    async def prepare(self, work: Callable[[], T], default: str, renamed: Mapping[str, str] | None = None) -> T:
        """Runs ``work`` off the event loop, since templates, tokenizing and grammars can take long.

        ``renamed`` maps the engine's options to the request's fields. ``default`` is for an error that names neither.
        """
        fields = {
            name: name for name in (*FIELDS, "logprobs", "length_penalty", "continue_final_message", "tool_choice")
        }
        self._check_queue(1)
        self._preparing += 1
        try:
            return await in_thread(work)
        except RequestError as error:
            raise from_refusal(error, {**fields, **(renamed or {})}, default) from None
        except RecursionError:
            raise ApiError("The request is nested too deeply. Flatten it.", default) from None
        finally:
            self._preparing -= 1

    async def load_and_start(
        self, requests: Sequence[Request], cleanup: contextlib.ExitStack, flow: Flow
    ) -> asyncio.Event:
        if self.load:
            self._preparing += 1
            try:
                await self.load()
            finally:
                self._preparing -= 1
        return self.start(requests, cleanup, flow)

    def start(self, requests: Sequence[Request], cleanup: contextlib.ExitStack, flow: Flow) -> asyncio.Event:
        """A request leaves the queue once it is computed, whether or not its client has read the reply."""
        self._check_queue(self._places(requests))
        self._started.update(requests)
        account().started = True
        cleanup.callback(self._started.difference_update, requests)
        self.metrics.expect(requests)
        try:
            changed = cleanup.enter_context(self.engine_thread.running(requests, flow))
        except BackendError as error:
            raise ApiError(str(error), status=503) from None
        if self.config.enable_log_requests and not self.config.disable_log_requests:
            for request in requests:
                prompt = request.prompt or request.first.tokens[: request.prompt_length].tolist()
                shown = prompt[: self.config.max_log_len]
                logger.info("request %s: %r, %s", request.id, shown, _settings_of(request))
        return changed

    def _places(self, requests: Collection[Request]) -> int:
        """In the queue. A text to embed or rerank takes one step, and so counts for far less than a reply."""
        sequences = sum(request.width for request in requests)
        return sequences if self.engine.model.task == "generate" else ceil_div(sequences, _INPUTS_A_PLACE)

    def _check_queue(self, sequences: int) -> None:
        most = self.config.max_queued_sequences * self.engine.config.data_parallel_size
        if sequences > most:
            raise ApiError(f"The request has {sequences} sequences, and the queue holds {most}. Send fewer.", "n")
        if sum(it._preparing + it._places(it._started.copy()) for it in self._all) + sequences > most:
            self.budget.evict_stalled()
            raise ApiError("The server's queue is full. Try again shortly.", status=429, code="queue_full")

    def sampling_params(self, body: Sampled, default_max_tokens: int | None = None, /, **more: Any) -> SamplingParams:
        defaults = {"max_tokens": default_max_tokens, **self.engine.model.defaults.sampling}
        return self.engine.admission.check_params(sampling_params(body, defaults, self.config, **more))


def _aliases(model: str) -> set[str]:
    """A short name and its Hub id are the same model."""
    full = full_name(model)
    if os.path.isabs(full):
        return set()
    return {full, *(short for short, repo in SHORT_NAMES.items() if repo.lower() == full)}


def no_such_model(name: str, services: Sequence[Service]) -> ApiError:
    known = [it for service in services for it in (*service.names, *itertools.islice(service.adapters, _MOST_LISTED))]
    message = f"There is no model {brief(name)} here. Ask for {' or '.join(map(repr, known))}."
    return ApiError(message, "model", 404, "model_not_found")


def _settings_of(request: Request) -> str:
    params = vars(request.params)
    return ", ".join(
        f"{name}={reprlib.repr(params[name])}" for name in ("n", "max_tokens", "temperature", "seed", "stop")
    )
