"""Runs a job and answers with it, as one body or as a stream. The body is what one chunk of the stream would be."""

import asyncio
import contextlib
import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response, StreamingResponse

from abreast.engine.cursor import Cursor, Delta
from abreast.engine.request import Choice, Request
from abreast.scheduler.sequence import Flow
from abreast.server import logprobs
from abreast.server.encoding import PIECE_BYTES, encode, encode_lazily, pieces
from abreast.server.errors import ApiError
from abreast.server.protocol import Generation, Json
from abreast.server.service import Service

SILENT_SECONDS = 10
"""A stream that has had nothing to send for so long shows that it is alive."""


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


def failure(request: Request) -> ApiError:
    return ApiError(request.error or "", status=400 if request.own_fault else 500)


async def finish(requests: Sequence[Request], changed: asyncio.Event) -> None:
    for request in requests:
        while not request.finished:
            await changed.wait()
            changed.clear()
        if request.error:
            raise failure(request)


async def answer(service: Service, job: Job, cleanup: contextlib.ExitStack) -> Response:
    is_chat = job.kind == "chat.completion"
    name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
    for request in job.requests:
        request.id = name
    flow = Flow(job.body.priority or 0, streams=bool(job.body.stream))
    changed = await service.load_and_start(job.requests, cleanup, flow)
    head: Json = {"id": name, "object": job.kind, "created": int(time.time()), "model": job.model}
    if job.body.stream:
        head["object"] += ".chunk" if is_chat else ""
        return streamed(_events(service, job, head, changed))
    await finish(job.requests, changed)
    return large_response(service, whole_reply(job, head))


def streamed(chunks: AsyncIterator[bytes], media_type: str = "text/event-stream") -> Response:
    return StreamingResponse(
        chunks, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type=media_type
    )


def large_response(service: Service, reply: Json) -> Response:
    """Its iterators are read as the client takes the body."""
    body = pieces(encode_lazily(reply))
    if len(first := next(body)) < PIECE_BYTES:
        return Response(first, media_type="application/json")
    return StreamingResponse(_in_turn(service, itertools.chain([first], body)), media_type="application/json")


def whole_reply(job: Job, head: Json) -> Json:
    """Of a job that has finished. It holds iterators, and so can be encoded only once."""
    choices = (formatter.format(update) for formatter in job.formatters if (update := formatter.cursor.read()))
    prompt = job.formatters[0].prompt_fields() if job.kind == "chat.completion" else {}  # or else each choice has them
    return head | {"choices": choices, "usage": job.usage()} | prompt


async def _in_turn(service: Service, body: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Each piece is made only once the client has taken the last, and after a full one the event loop gets a turn."""
    for piece in body:
        yield piece
        if len(piece) >= PIECE_BYTES:
            async with service.writing:
                await asyncio.sleep(0)


async def _events(service: Service, job: Job, head: Json, changed: asyncio.Event) -> AsyncIterator[bytes]:
    options = job.body.stream_options
    counted = bool(options and options.include_usage)
    running = counted and bool(options and options.continuous_usage_stats)

    def events(choices: Iterator[Json | None]) -> Iterator[bytes]:
        usage = {"usage": job.usage() if running else None} if counted else {}
        for choice in filter(None, choices):
            yield b"data: "
            yield from encode_lazily(head | {"choices": [choice]} | usage)
            yield b"\n\n"

    def updates() -> Iterator[Json | None]:
        for formatter in job.formatters:
            if (update := formatter.cursor.read()) and not formatter.request.error:
                yield formatter.format(update)

    choices: Iterator[Json | None] = (formatter.first_chunk() for formatter in job.formatters)
    spoke = time.monotonic()
    while True:
        async for piece in _in_turn(service, pieces(events(choices))):
            yield piece
            spoke = time.monotonic()
        if time.monotonic() - spoke > SILENT_SECONDS and getattr(job.body, "tools", None):  # a call is held back
            yield b": ping\n\n"
            spoke = time.monotonic()
        if failed := next((request for request in job.requests if request.error), None):
            yield b"data: %b\n\ndata: [DONE]\n\n" % encode(failure(failed).body())
            return
        if all(formatter.cursor.done for formatter in job.formatters):
            break
        await changed.wait()
        changed.clear()
        choices = updates()
    if counted:
        yield b"data: %b\n\n" % encode(head | {"choices": [], "usage": job.usage()})
    yield b"data: [DONE]\n\n"
