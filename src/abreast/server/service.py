"""What the routes share: the engine, the model's names, and the count of open requests."""

import asyncio
import contextlib
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import BackendError, RequestError, brief
from abreast.core.notices import logger, notice
from abreast.core.sizes import format_size
from abreast.engine.async_llm import AsyncLLM
from abreast.engine.request import Request
from abreast.engine.results import Footprint
from abreast.scheduler.sequence import Flow
from abreast.server.errors import ApiError, from_refusal
from abreast.server.metrics import Metrics
from abreast.server.protocol import ModelBody, Sampled
from abreast.server.sampling import FIELDS, sampling_params
from abreast.server.settings import ServerConfig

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
    "lora_request": "no adapter is loaded",
    **dict.fromkeys(("audio", "prompt_embeds", "mm_processor_kwargs"), _TEXT_ONLY),
}
_IGNORED_FIELDS = ("user", "metadata", "store", "service_tier", "prediction", "safety_identifier", "prompt_cache_key")
_MAX_REMEMBERED = 100
_THREADS = 32
"""Far more than there are cores, since a thread that is busy for long is usually waiting for a grammar to compile."""


class Service:
    def __init__(self, llm: AsyncLLM, config: ServerConfig, names: Sequence[str]) -> None:
        self.llm, self.config, self.names = llm, config, names
        self.engine, self.engine_thread = llm._engine, llm._thread
        self.engine.scheduler.most_owners = config.dyn_max_batch_size
        self.metrics = Metrics(self.engine, names[0], log=not config.disable_log_stats)
        self.engine_thread.on_step = self.metrics.after_step
        self._sequences = self._bytes = 0
        self._threads = ThreadPoolExecutor(_THREADS, "abreast-request")
        self._unknown = set(_IGNORED_FIELDS)
        # llguidance holds the GIL while it reads the vocabulary, so have it do that before any request comes.
        with contextlib.suppress(RequestError):
            self.engine.admission.check_params(SamplingParams(structured_outputs={"json_object": True}))

    def check(self, body: ModelBody) -> str:
        """Returns the model's name. A field that would change the reply is refused; an unknown one is logged once."""
        if body.model and body.model not in self.names:
            message = f"There is no model {brief(body.model)} here. Ask for {' or '.join(map(repr, self.names))}."
            raise ApiError(message, "model", 404, "model_not_found")
        for name, value in (body.model_extra or {}).items():
            if value and (name in _REFUSED or (name == "modalities" and value != ["text"])):
                raise ApiError(f"{name} is not supported: {_REFUSED.get(name, _TEXT_ONLY)}.", name)
            if name not in self._unknown and len(self._unknown) < _MAX_REMEMBERED:
                self._unknown.add(name[:100])
                notice(f"a request has the field {brief(name)}, which is ignored.")
        return body.model or self.names[0]

    async def prepare(self, work: Callable[[], T], default: str, renamed: Mapping[str, str] | None = None) -> T:
        """Runs ``work`` off the event loop, since templates, tokenizing and grammars can take long.

        ``renamed`` maps the engine's options to the request's fields. ``default`` is for an error that names neither.
        """
        fields = {name: name for name in (*FIELDS, "logprobs", "length_penalty", "continue_final_message")}
        with self._counted(1, 0):
            try:
                return await asyncio.wrap_future(self._threads.submit(work))
            except RequestError as error:
                raise from_refusal(error, {**fields, **(renamed or {})}, default) from None
            except RecursionError:
                raise ApiError("The request is nested too deeply. Flatten it.", default) from None

    def start(self, requests: Sequence[Request], cleanup: contextlib.ExitStack, flow: Flow) -> asyncio.Event:
        context, strict = self.engine.plan.limits.context, self.engine.config.max_memory is not None
        footprints = [Footprint.of(request.prompt_length, request.params, context) for request in requests]
        size = sum((it.tokens if strict else 0) + it.records + 2 * it.dicts for it in footprints)
        cleanup.enter_context(self._counted(sum(request.width for request in requests), size))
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

    @contextlib.contextmanager
    def _counted(self, sequences: int, size: int) -> Iterator[None]:
        most, room = self.config.max_queued_sequences, self.engine.plan.results
        if sequences > most:
            raise ApiError(f"The request has {sequences} sequences, and the queue holds {most}. Send fewer.", "n")
        if size > room:
            raise ApiError(
                f"The reply could take {format_size(size)}, and the memory plan leaves {format_size(room)}. Lower "
                "max_tokens, n or the number of logprobs.",
                "max_tokens",
            )
        if self._sequences + sequences > most or self._bytes + size > room:
            raise ApiError("The server's queue is full. Try again shortly.", status=429, code="queue_full")
        self._sequences, self._bytes = self._sequences + sequences, self._bytes + size
        try:
            yield
        finally:
            self._sequences, self._bytes = self._sequences - sequences, self._bytes - size

    def sampling_params(self, body: Sampled, default_max_tokens: int | None = None, /, **more: Any) -> SamplingParams:
        defaults = {"max_tokens": default_max_tokens, **self.engine.model.defaults.sampling}
        return self.engine.admission.check_params(sampling_params(body, defaults, self.config, **more))


def _brief(request: Request) -> str:
    params = vars(request.params)
    return ", ".join(
        f"{name}={reprlib.repr(params[name])}" for name in ("n", "max_tokens", "temperature", "seed", "stop")
    )
