"""Runs a job and answers with it, as one body or as a stream. The body is what one chunk of the stream would be."""

import asyncio
import contextlib
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response, StreamingResponse

from abreast.engine.cursor import Cursor, Delta
from abreast.engine.request import Choice, Request
from abreast.scheduler.sequence import Flow
from abreast.server import logprobs
from abreast.server.errors import ApiError, encode, json_response
from abreast.server.protocol import Generation, Json
from abreast.server.service import Service

_FEW_LOGPROBS = 2000
"""A chunk with more logprobs than this is formatted in another thread, so that it does not delay other streams."""


@dataclass
class ChoiceFormatter(ABC):
    """Formats one choice as the API's JSON."""

    index: int
    request: Request
    choice: Choice
    body: Generation

    def __post_init__(self) -> None:
        self.cursor = Cursor(self.request, self.choice)
        self._name_of = logprobs.TokenNames(self.request, self.body.return_tokens_as_token_ids)

    def first_chunk(self) -> Json | None:
        """A stream's first chunk, which needs no token."""
        return None

    def prompt_fields(self) -> Json:
        """The prompt's logprobs and token ids, if they were asked for."""
        request, fields = self.request, Json()
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.of_prompt(request)
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = request.first.tokens[: request.prompt_length].tolist()
        return fields

    @abstractmethod
    def format(self, update: Delta) -> Json | None:
        """An entry of ``choices``. None if there is nothing to send yet."""

    def _entry(self, update: Delta, **fields: Any) -> Json:
        stop = self.choice.stop_reason if update.finish_reason else None
        ids = {"token_ids": update.tokens} if self.body.return_token_ids else {}
        return {"index": self.index, "finish_reason": update.finish_reason, "stop_reason": stop, **fields, **ids}


@dataclass(frozen=True)
class Job:
    kind: str
    """The ``object`` of its reply."""
    model: str
    body: Generation
    requests: Sequence[Request]
    formatters: Sequence[ChoiceFormatter]

    def usage(self) -> Json:
        prompt = sum(request.prompt_length for request in self.requests)
        generated, cached = sum(it.generated for it in self.requests), sum(it.first.cached or 0 for it in self.requests)
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated, **details}


def _error(request: Request) -> ApiError:
    return ApiError(request.error or "", status=400 if request.own_fault else 500)


async def finish(requests: Sequence[Request], changed: asyncio.Event) -> None:
    for request in requests:
        while not request.finished:
            await changed.wait()
            changed.clear()
        if request.error:
            raise _error(request)


async def answer(service: Service, job: Job, cleanup: contextlib.ExitStack) -> Response:
    is_chat = job.kind == "chat.completion"
    name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
    for request in job.requests:
        request.id = name
    changed = service.start(job.requests, cleanup, Flow(job.body.priority or 0, streams=bool(job.body.stream)))
    head: Json = {"id": name, "object": job.kind, "created": int(time.time()), "model": job.model}
    if job.body.stream:
        head["object"] += ".chunk" if is_chat else ""
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_events(job, head, changed), headers=headers, media_type="text/event-stream")
    await finish(job.requests, changed)

    def whole() -> Response:
        choices = [formatter.format(update) for formatter in job.formatters if (update := formatter.cursor.read())]
        prompt = job.formatters[0].prompt_fields() if is_chat else {}  # a completion has these in each choice
        return json_response(head | {"choices": choices, "usage": job.usage()} | prompt)

    params = job.requests[0].params
    return whole() if params.logprobs is None and params.prompt_logprobs is None else await asyncio.to_thread(whole)


async def _events(job: Job, head: Json, changed: asyncio.Event) -> AsyncIterator[bytes]:
    options = job.body.stream_options
    counted = bool(options and options.include_usage)
    running = counted and bool(options and options.continuous_usage_stats)

    def event(choice: Json | None) -> bytes:
        usage = {"usage": job.usage() if running else None} if counted else {}
        return b"data: %b\n\n" % encode(head | {"choices": [choice]} | usage) if choice else b""

    def events(batch: list[tuple[ChoiceFormatter, Delta]]) -> bytes:
        return b"".join(event(formatter.format(update)) for formatter, update in batch)

    yield b"".join(event(formatter.first_chunk()) for formatter in job.formatters)
    scored = job.requests[0].params.prompt_logprobs is not None
    while not all(formatter.cursor.done for formatter in job.formatters):
        await changed.wait()
        changed.clear()
        batch = [(formatter, update) for formatter in job.formatters if (update := formatter.cursor.read())]
        if failed := next((request for request in job.requests if request.error), None):
            yield b"data: %b\n\ndata: [DONE]\n\n" % encode(_error(failed).body())
            return
        heavy = (
            scored
            or sum(update.records.nbytes for _, update in batch if update.records is not None) > 8 * _FEW_LOGPROBS
        )
        if data := await asyncio.to_thread(events, batch) if heavy else events(batch):
            yield data
    if counted:
        yield b"data: %b\n\n" % encode(head | {"choices": [], "usage": job.usage()})
    yield b"data: [DONE]\n\n"
