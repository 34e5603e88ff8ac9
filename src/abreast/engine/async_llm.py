"""The API for asyncio. Requests that are open together share steps, and a slow reader holds up no other."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from abreast.api.beam_params import BeamSearchOutput, BeamSearchParams
from abreast.api.lora import LoRARequest
from abreast.api.outputs import RequestOutput
from abreast.api.pooling import EmbeddingRequestOutput, PoolingParams, RerankOutput
from abreast.api.prompts import Message, Prompt
from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import BackendError, GenerationError, RequestError
from abreast.engine import calls, pooling_calls
from abreast.engine.engine import Engine
from abreast.engine.output_reader import OutputReader
from abreast.engine.replicas import start_engine
from abreast.engine.request import Request
from abreast.engine.thread import EngineThread
from abreast.options.config import EngineConfig
from abreast.options.foreign import foreign_keywords
from abreast.options.kinds import INTEGER
from abreast.scheduler.sequence import Flow
from abreast.text.tokenizer import Tokenizer

Outputs = AsyncGenerator[RequestOutput, None]
_Self = TypeVar("_Self")


class AsyncLLM:
    """A loaded model, with the keywords of ``LLM``. Making one blocks until it is ready."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._drive(start_engine(EngineConfig.from_options({"model": model, **options})))

    def _drive(self, engine: Engine) -> None:
        self._engine, self._thread = engine, EngineThread(engine)
        self._named: dict[str, Request] = {}
        self._close = weakref.finalize(self, self._thread.close)

    @classmethod
    def _over(cls, engine: Engine) -> "AsyncLLM":
        llm = cls.__new__(cls)
        llm._drive(engine)
        return llm

    @foreign_keywords
    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> Outputs:
        """Yields the output whenever it has grown. Closing the iterator, or cancelling its task, aborts the request.

        A lower ``priority`` is served first.
        """
        return self._follow(prompt, sampling_params, request_id, priority, lora_request)

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> Outputs:
        """The same for a conversation."""
        calling = {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": parallel_tool_calls}
        chat = calls.chat_of(messages, chat_template_kwargs, reasoning_effort=reasoning_effort, **calling)
        return self._follow(chat, sampling_params, request_id, priority, lora_request)

    async def beam_search(
        self, prompt: Prompt, params: BeamSearchParams, *, lora_request: LoRARequest | None = None
    ) -> BeamSearchOutput:
        (request,) = await asyncio.to_thread(calls.prepare_beams, self._engine, [prompt], params, lora_request)
        await self._finish([request])
        if request.error:
            raise GenerationError(request.error)
        return calls.beam_output(self._engine, request.output())

    async def embed(
        self,
        prompts: Prompt | Sequence[int] | Sequence[Prompt | Sequence[int]],
        *,
        pooling_params: PoolingParams | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """As ``LLM.embed``. Cancelling its task aborts what is left."""
        options = pooling_params, dimensions, truncate_prompt_tokens, prompt_name
        requests = await asyncio.to_thread(pooling_calls.embedding_requests, self._engine, prompts, *options)
        await self._finish(requests)
        return await asyncio.to_thread(pooling_calls.embeddings, requests)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[RerankOutput]:
        """As ``LLM.rerank``."""
        documents, top_n = pooling_calls.rerank_arguments(query, documents, top_n)
        options = truncate_prompt_tokens, instruction
        requests = await asyncio.to_thread(pooling_calls.pair_requests, self._engine, query, documents, *options)
        await self._finish(requests)
        return pooling_calls.ranking(requests, documents, top_n)

    async def _finish(self, requests: Sequence[Request]) -> None:
        with self._thread.running(requests, Flow()) as changed:
            for request in requests:
                while not request.finished:
                    await changed.wait()
                    changed.clear()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Its iterator ends, after an output whose finish_reason is "abort". An id that is not open is ignored."""
        for name in request_ids(request_id):
            if request := self._named.get(name):
                self._thread.abort(request)

    async def check_health(self) -> None:
        """Raises if the engine has given up, or has stopped making progress."""
        if fault := self._thread.fault:
            raise BackendError(fault)

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.admission.tokenizer

    def close(self) -> None:
        """Fails the requests that are open, stops the threads and frees the memory."""
        self._close()

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _follow(
        self,
        prompt: Any,
        params: Any,
        name: str | None,
        priority: int,
        lora_request: LoRARequest | None,
    ) -> Outputs:
        priority = INTEGER.check("priority", priority, RequestError)
        (request,), compact = await asyncio.to_thread(
            calls.prepare, self._engine, [prompt], params, lora_request=lora_request
        )
        request.id = request.id if name is None else name
        if self._named.setdefault(request.id, request) is not request:
            raise RequestError(f"request_id {name!r} is in use. Give each open request its own, or leave it out.")
        reader = OutputReader(request, compact)
        try:
            with self._thread.running([request], Flow(priority, streams=reader.kind != "final_only")) as changed:
                while not reader.done:
                    await changed.wait()
                    changed.clear()
                    output = reader.read()
                    if request.error:
                        raise GenerationError(request.error)
                    if output:
                        yield output
        finally:
            del self._named[request.id]


def request_ids(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
