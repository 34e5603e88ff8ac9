"""Answers the lines of ``abreast generate``."""

import contextlib
import functools
from collections.abc import Callable, Sequence

from abreast.batch.lines import Json, Line, Result, encode
from abreast.batch.prompt_file import RESULT_KEYS
from abreast.batch.prompt_requests import Prompting
from abreast.batch.room import Room, run_to_end
from abreast.core.errors import AbreastError, BackendError
from abreast.engine.async_llm import AsyncLLM
from abreast.engine.request import Request
from abreast.scheduler.sequence import DEFAULT_FLOW


class Prompts:
    def __init__(self, prompting: Prompting, lines: Sequence[Line], llm: AsyncLLM) -> None:
        self._prompting, self._engine, self._thread, self._room = prompting, llm._engine, llm._thread, Room(llm._engine)
        if any(line.for_server for line in lines):
            from abreast.batch.prompt_bodies import service_over

            self._service = service_over(llm, prompting.server)

    async def __call__(self, line: Line, seed: int, name: str) -> Result:
        fields = {key: value for key, value in line.fields.items() if key not in RESULT_KEYS}
        with contextlib.ExitStack() as cleanup:
            try:
                async with self._room.admitting(cleanup) as requests:
                    request, reply_fields = await self._prepare(line, seed, name)
                    requests.append(request)
            except BackendError:
                raise
            except AbreastError as error:
                return Result(encode(fields | {"error": str(error)}), str(error))
            if await run_to_end(requests, lambda: cleanup.enter_context(self._thread.running(requests, DEFAULT_FLOW))):
                return Result(encode(fields | {"error": request.error}), request.error)
        return Result(encode(fields | _result(request, reply_fields())))

    async def _prepare(self, line: Line, seed: int, name: str) -> tuple[Request, Callable[[], list[Json]]]:
        engine, prompting = self._engine, self._prompting
        if not line.for_server:
            return prompting.request(engine, line.fields, seed), list
        from abreast.batch import jobs, prompt_bodies

        messages = prompting.messages(engine, line.fields)
        body = prompt_bodies.body_of(line.fields, messages, prompting.sampling, engine.model.defaults.sampling)
        job = await jobs.prepare(self._service, body, seed)
        return job.requests[0], functools.partial(prompt_bodies.reply_fields, job, name)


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
