"""What the routes share: the engine, the model's names, and the limits on open requests."""

import asyncio
import contextlib
import itertools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import BackendError, RequestError, brief
from abreast.core.notices import logger, notice
from abreast.core.sizes import MIB
from abreast.engine.async_llm import AsyncLLM
from abreast.engine.replicas import schedulers_of
from abreast.engine.request import Request
from abreast.runner.adapters import Adapter
from abreast.runner.model import Model
from abreast.scheduler.sequence import Flow
from abreast.server.adapters import Served
from abreast.server.budget import SETTLE_SECONDS, Budget
from abreast.server.errors import ApiError, from_refusal
from abreast.server.metrics import Metrics
from abreast.server.protocol import ModelBody, Sampled
from abreast.server.sampling import FIELDS, sampling_params
from abreast.server.settings import ServerConfig
from abreast.server.threads import in_thread
from abreast.system import allocator
from abreast.system.reservations import account
from abreast.text.grammar import read_vocabulary

T = TypeVar("T")
_TEXT_ONLY = "the model reads and writes only text"
_REFUSED = {
    "suffix": "the model only continues a text",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "chat_template": "the server's own is used, which --chat-template sets",
    "logits_processors": "use logit_bias, allowed_token_ids or bad_words",
    "cache_salt": "all clients share the prefix cache, unless the server runs with --no-enable-prefix-caching",
    "web_search_options": "the server searches nothing",
    "lora_request": "name the adapter as the model",
    **dict.fromkeys(("audio", "prompt_embeds", "mm_processor_kwargs"), _TEXT_ONLY),
}
_IGNORED_FIELDS = ("user", "metadata", "store", "service_tier", "prediction", "safety_identifier", "prompt_cache_key")
_MAX_REMEMBERED = 100
_MOST_LISTED = 16
_REQUEST_BYTES = 256 * MIB
_CACHED_WORDS = 256


def before_plan(model: Model) -> int:
    """Loads what would otherwise come with the first requests. Returns the room that requests would like."""
    if model.tokenizer is not None:
        model.tokenizer.limit_cache(_CACHED_WORDS)
        with contextlib.suppress(RequestError):
            read_vocabulary(model.tokenizer, model.sampleable, model.eos)
    allocator.trim()
    return _REQUEST_BYTES


class Service:
    def __init__(self, llm: AsyncLLM, config: ServerConfig, names: Sequence[str]) -> None:
        self.llm, self.config, self.names = llm, config, names
        self.engine, self.engine_thread = llm._engine, llm._thread
        for scheduler in schedulers_of(self.engine):
            scheduler.most_owners = config.dyn_max_batch_size
        self.adapters = {
            name: Served(self.engine.model.adapters.named[name], path, parent or names[0])
            for name, path, parent in self.engine.config.lora_modules or ()
        }
        self.metrics = Metrics(self.engine, names[0], log=not config.disable_log_stats)
        self.engine_thread.on_step = self._after_step
        self.budget = Budget(self.engine.plan.results, self.engine.config.max_memory)
        self.writing = asyncio.Lock()
        """Large replies take turns to format a piece, so that the event loop never has more than one to do."""
        self._started: set[Request] = set()
        self._preparing, self._ended_grammar = 0, 0.0
        self._unknown = set(_IGNORED_FIELDS)

    def _after_step(self, began: float, changed: Sequence[Request]) -> None:
        self.metrics.after_step(began, changed)
        self._started.difference_update([request for request in changed if request.finished])
        has_grammar = any(request.params.structured_outputs for request in changed)
        if has_grammar and began > self._ended_grammar + SETTLE_SECONDS and self.budget.is_near_ceiling():
            self._ended_grammar = began
            self.engine.end_costliest_grammar()

    def check(self, body: ModelBody) -> tuple[str, Adapter | None]:
        """Returns the model's name and adapter. A field that would change the reply is refused.

        An unknown one is logged once.
        """
        served = self.adapters.get(body.model or "")
        if body.model and body.model not in self.names and not served:
            known = [*self.names, *itertools.islice(self.adapters, _MOST_LISTED)]
            message = f"There is no model {brief(body.model)} here. Ask for {' or '.join(map(repr, known))}."
            raise ApiError(message, "model", 404, "model_not_found")
        for name, value in (body.model_extra or {}).items():
            if value and (name in _REFUSED or (name == "modalities" and value != ["text"])):
                raise ApiError(f"{name} is not supported: {_REFUSED.get(name, _TEXT_ONLY)}.", name)
            if name not in self._unknown and len(self._unknown) < _MAX_REMEMBERED:
                self._unknown.add(name[:100])
                notice(f"a request has the field {brief(name)}, which is ignored.")
        return body.model or self.names[0], served.adapter if served else None

    async def prepare(self, work: Callable[[], T], default: str, renamed: Mapping[str, str] | None = None) -> T:
        """Runs ``work`` off the event loop, since templates, tokenizing and grammars can take long.

        ``renamed`` maps the engine's options to the request's fields. ``default`` is for an error that names neither.
        """
        fields = {name: name for name in (*FIELDS, "logprobs", "length_penalty", "continue_final_message")}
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

    def start(self, requests: Sequence[Request], cleanup: contextlib.ExitStack, flow: Flow) -> asyncio.Event:
        """A request leaves the queue once it is computed, whether or not its client has read the reply."""
        self._check_queue(sum(request.width for request in requests))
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
                logger.info("request %s: %r, %s", request.id, prompt[: self.config.max_log_len], _brief(request))
        return changed

    def _check_queue(self, sequences: int) -> None:
        most = self.config.max_queued_sequences * self.engine.config.data_parallel_size
        if sequences > most:
            raise ApiError(f"The request has {sequences} sequences, and the queue holds {most}. Send fewer.", "n")
        if self._preparing + sum(request.width for request in self._started.copy()) + sequences > most:
            self.budget.evict_stalled()
            raise ApiError("The server's queue is full. Try again shortly.", status=429, code="queue_full")

    def sampling_params(self, body: Sampled, default_max_tokens: int | None = None, /, **more: Any) -> SamplingParams:
        defaults = {"max_tokens": default_max_tokens, **self.engine.model.defaults.sampling}
        return self.engine.admission.check_params(sampling_params(body, defaults, self.config, **more))


def _brief(request: Request) -> str:
    params = vars(request.params)
    return ", ".join(
        f"{name}={reprlib.repr(params[name])}" for name in ("n", "max_tokens", "temperature", "seed", "stop")
    )
