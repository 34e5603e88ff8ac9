"""Answers the lines of ``abreast generate``, as many at once as fit in the memory plan."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence

from abreast.batch.lines import Json, Line, Result
from abreast.batch.prompt_file import RESULT_KEYS
from abreast.batch.prompt_requests import Prompting
from abreast.batch.run import stop_unless_repeatable
from abreast.core.errors import AbreastError
from abreast.engine.async_llm import AsyncLLM
from abreast.engine.request import Request
from abreast.engine.results import Footprint, must_be_compact


class Prompts:
    def __init__(self, prompting: Prompting, lines: Sequence[Line], llm: AsyncLLM) -> None:
        self._prompting, self._engine, self._thread = prompting, llm._engine, llm._thread
        self._admitting, self._freed, self._used = asyncio.Lock(), asyncio.Event(), 0
        if any(line.for_server for line in lines):
            from abreast.batch.prompt_bodies import service_over

            self._service = service_over(llm, prompting.server)

    async def __call__(self, line: Line, seed: int, name: str) -> Result:
        fields = {key: value for key, value in line.fields.items() if key not in RESULT_KEYS}
        async with self._admitting:  # so only one request holds memory while it waits for room
            try:
                request, reply_fields = await self._prepare(line, seed, name)
                size = self._size(request)
            except AbreastError as error:
                return Result(fields | {"error": str(error)}, str(error))
            while self._used and self._used + size > self._engine.plan.results:
                self._freed.clear()
                await self._freed.wait()
            self._used += size
        try:
            await self._run(request)
        finally:
            self._used -= size
            self._freed.set()
        if request.error:
            if not request.own_fault:
                stop_unless_repeatable(request.error)
            return Result(fields | {"error": request.error}, request.error)
        return Result(fields | _result(request, reply_fields()))

    async def _prepare(self, line: Line, seed: int, name: str) -> tuple[Request, Callable[[], list[Json]]]:
        engine, prompting = self._engine, self._prompting
        if not line.for_server:
            await asyncio.sleep(0)  # results that have finished go to the journal first
            return prompting.request(engine, line.fields, seed), list
        from abreast.batch import prompt_bodies

        messages = prompting.messages(engine, line.fields)
        body = prompt_bodies.body_of(line.fields, messages, prompting.sampling, engine.model.defaults.sampling)
        job = await prompt_bodies.prepare(self._service, body, seed)
        return job.requests[0], functools.partial(prompt_bodies.reply_fields, job, name)

    def _size(self, request: Request) -> int:
        """Raises if it would not fit even alone."""
        plan = self._engine.plan
        footprint = Footprint.of(request.prompt_length, request.params, plan.limits.context)
        must_be_compact([footprint], plan.results, strict=self._engine.config.max_memory is not None)
        return footprint.tokens + footprint.records

    async def _run(self, request: Request) -> None:
        """It is woken once, and not for each token."""
        loop, finished = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: Request) -> None:
            with contextlib.suppress(RuntimeError):  # the run has stopped, and its loop has closed
                loop.call_soon_threadsafe(finished.set)

        request.on_finish = wake
        with self._thread.running([request]):
            await finished.wait()


def _result(request: Request, reply_fields: Sequence[Json]) -> Json:
    output = request.output(compact=True)
    result: Json = {"outputs": [], "num_prompt_tokens": request.prompt_length}
    for index, choice in enumerate(output.outputs):
        entry = {key: getattr(choice, key) for key in ("text", "token_ids", "finish_reason", "stop_reason")}
        if choice.logprobs is not None:
            entry |= {"cumulative_logprob": choice.cumulative_logprob, "logprobs": choice.logprobs}
        result["outputs"].append(entry | reply_fields[index] if reply_fields else entry)
    if output.prompt_logprobs is not None:
        result["prompt_logprobs"] = output.prompt_logprobs
    return result
