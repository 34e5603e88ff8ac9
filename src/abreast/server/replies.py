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
from abreast.server.errors import ApiError, encode, json_response
from abreast.server.protocol import Generation
from abreast.server.service import Service

Json = dict[str, Any]
_FEW_LOGPROBS = 2000
"""More are written in another thread, so that other streams go on."""


class Speaker(ABC):
    """Puts one choice into the protocol's words."""

    def __init__(self, index: int, request: Request, choice: Choice, body: Generation) -> None:
        self.index, self.request, self.body = index, request, body
        self.cursor = Cursor(request, choice)

    def opening(self) -> Json | None:
        """A stream's first chunk, which needs no token."""
        return None

    def beside(self) -> Json:
        """What a whole body has besides its choices and usage."""
        return {}

    @abstractmethod
    def say(self, news: Delta) -> Json | None:
        """An entry of ``choices``. None if nothing can be said yet."""

    def _entry(self, news: Delta, **fields: Any) -> Json:
        stop = self.cursor.choice.stop_reason if news.finish_reason else None
        ids = {"token_ids": news.tokens} if self.body.return_token_ids else {}
        return {"index": self.index, "finish_reason": news.finish_reason, "stop_reason": stop, **fields, **ids}


@dataclass(frozen=True)
class Job:
    kind: str
    """The ``object`` of its reply."""
    model: str
    body: Generation
    requests: Sequence[Request]
    speakers: Sequence[Speaker]

    def usage(self) -> Json:
        prompt = sum(request.prompt_length for request in self.requests)
        made, cached = sum(it.generated for it in self.requests), sum(it.first.cached or 0 for it in self.requests)
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made, **details}

    def error(self) -> ApiError | None:
        return next((_error(request) for request in self.requests if request.error), None)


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
    name = f"{'chatcmpl' if job.kind.startswith('chat') else 'cmpl'}-{uuid.uuid4().hex}"
    for request in job.requests:
        request.id = name
    changed = service.start(job.requests, cleanup)
    head: Json = {"id": name, "object": job.kind, "created": int(time.time()), "model": job.model}
    if job.body.stream:
        head["object"] += ".chunk" * job.kind.startswith("chat")
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_events(job, head, changed), headers=headers, media_type="text/event-stream")
    await finish(job.requests, changed)

    def whole() -> Response:
        choices = [speaker.say(news) for speaker in job.speakers if (news := speaker.cursor.read())]
        return json_response(head | {"choices": choices, "usage": job.usage()} | job.speakers[0].beside())

    return await asyncio.to_thread(whole) if _has_logprobs(job) else whole()


def _has_logprobs(job: Job) -> bool:
    params = job.requests[0].params
    return params.logprobs is not None or params.prompt_logprobs is not None


async def _events(job: Job, head: Json, changed: asyncio.Event) -> AsyncIterator[bytes]:
    options = job.body.stream_options
    counted = bool(options and options.include_usage)
    running = counted and bool(options and options.continuous_usage_stats)

    def event(choice: Json | None) -> bytes:
        usage = {"usage": job.usage() if running else None} if counted else {}
        return b"data: %b\n\n" % encode(head | {"choices": [choice]} | usage) if choice else b""

    def events(batch: list[tuple[Speaker, Delta]]) -> bytes:
        return b"".join(event(speaker.say(news)) for speaker, news in batch)

    yield b"".join(event(speaker.opening()) for speaker in job.speakers)
    scored = job.requests[0].params.prompt_logprobs is not None
    while not all(speaker.cursor.done for speaker in job.speakers):
        await changed.wait()
        changed.clear()
        batch = [(speaker, news) for speaker in job.speakers if (news := speaker.cursor.read())]
        if error := job.error():
            yield b"data: %b\n\ndata: [DONE]\n\n" % encode(error.body())
            return
        heavy = scored or sum(news.records.nbytes for _, news in batch if news.records is not None) > 8 * _FEW_LOGPROBS
        if data := await asyncio.to_thread(events, batch) if heavy else events(batch):
            yield data
    if counted:
        yield b"data: %b\n\n" % encode(head | {"choices": [], "usage": job.usage()})
    yield b"data: [DONE]\n\n"
