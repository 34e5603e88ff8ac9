"""Answers the lines of ``abreast run-batch``, in the format of OpenAI's Batch API."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence

from abreast.batch import jobs
from abreast.batch.lines import Json, Line, Result
from abreast.batch.room import Room, run_to_end
from abreast.core.errors import BackendError, RequestError, brief
from abreast.engine.async_llm import AsyncLLM
from abreast.scheduler.sequence import DEFAULT_FLOW
from abreast.server.encoding import encode_lazily
from abreast.server.errors import ApiError, validated
from abreast.server.protocol import ChatBody, CompletionBody
from abreast.server.replies import Job, whole_reply
from abreast.server.service import Service
from abreast.server.settings import ServerConfig

_BODIES: dict[str, type[jobs.Body]] = {"/v1/chat/completions": ChatBody, "/v1/completions": CompletionBody}


class Responses:
    def __init__(self, llm: AsyncLLM, config: ServerConfig, names: Sequence[str], cached_tokens: bool) -> None:
        # A line waits for room, so the queue is never full.
        self.service = Service(llm, dataclasses.replace(config, max_queued_sequences=sys.maxsize), names)
        self._room, self._cached_tokens = Room(llm._engine), cached_tokens

    async def __call__(self, line: Line, seed: int, name: str) -> Result:
        try:
            status, body, error = 200, self._reply(await self._run(line, seed, name), name), None
        except ApiError as refusal:
            if refusal.status == 503:
                raise BackendError(str(refusal)) from None
            status, body = refusal.status, refusal.body()
            hint = " Or give that name as --served-model-name." if refusal.code == "model_not_found" else ""
            # OpenAI gives an error as the body, and vLLM beside it.
            error = {"code": refusal.code or body["error"]["type"], "message": f"{refusal}{hint}"}
        response = {"status_code": status, "request_id": f"req_{name}", "body": body}
        fields = {"id": f"batch_req_{name}", "custom_id": line.fields["custom_id"], "response": response}
        return Result(encode_lazily(fields | {"error": error}), error["message"] if error else None)

    async def _run(self, line: Line, seed: int, name: str) -> Job:
        url = line.fields["url"]
        if (kind := _BODIES.get("/v1/" + url.removeprefix("/v1").strip("/"))) is None:  # Azure's lack /v1
            raise ApiError(f"There is no route {brief(url)} in a batch. Use {' or '.join(_BODIES)}.", "url", 404)
        with contextlib.ExitStack() as cleanup:
            try:
                async with self._room.admitting(cleanup) as requests:
                    job = await jobs.prepare(self.service, validated(kind, line.fields["body"]), seed)
                    requests += job.requests
            except RequestError as error:
                raise ApiError(str(error), status=413, code="request_too_large") from None
            for request in requests:
                request.id = f"req_{name}"
            if failed := await run_to_end(requests, lambda: self.service.start(requests, cleanup, DEFAULT_FLOW)):
                raise ApiError(failed.error or "", status=400 if failed.own_fault else 500)
        return job

    def _reply(self, job: Job, name: str) -> Json:
        """The server's, without what would differ between two runs: the time, random ids and cache hits."""
        prefix = "chatcmpl" if isinstance(job.body, ChatBody) else "cmpl"
        reply = whole_reply(job, {"id": f"{prefix}-{name}", "object": job.kind, "created": 0, "model": job.model})
        reply["choices"] = (jobs.with_stable_call_ids(choice, name) for choice in reply["choices"])
        if not self._cached_tokens:
            reply["usage"]["prompt_tokens_details"] = None
        return reply
