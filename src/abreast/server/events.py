"""Runs one reply for an API that has translated its request, and gives the reply as events."""

import asyncio
import bisect
import contextlib
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from abreast.engine.cursor import Cursor
from abreast.engine.request import Request
from abreast.scheduler.sequence import Flow
from abreast.server.encoding import encode
from abreast.server.protocol import Json
from abreast.server.replies import SILENT_SECONDS, failure, finish
from abreast.server.service import Service
from abreast.text.chat.events import Call, Event
from abreast.text.chat.formats import ReplyFormat
from abreast.text.chat.shape import ReplyShape

_RAW_TEXT = ReplyShape(ReplyFormat(reasoning=None), "reply", frozenset())


class Reply:
    def __init__(self, request: Request, changed: asyncio.Event, streams: bool) -> None:
        self.request, self._changed, self._streams = request, changed, streams
        self.shape, self._choice = request.shape or _RAW_TEXT, request.choices[0]
        self._parser, self._cursor = self.shape.parser(), Cursor(request, self._choice)
        self.began = self.first_token = time.monotonic()
        self._has_reasoned = False

    @classmethod
    async def start(
        cls,
        service: Service,
        make: Callable[[], Request],
        fields: Mapping[str, str],
        streams: bool,
        cleanup: contextlib.ExitStack,
    ) -> "Reply":
        """``make`` runs off the event loop. ``fields`` maps the words of errors to the API's own fields."""
        request = await service.prepare(make, "messages", fields)
        return cls(request, await service.load_and_start([request], cleanup, Flow(streams=streams)), streams)

    async def events(self) -> AsyncIterator[list[Event]]:
        """An empty list follows a long silence, as while a call is held back. A failure raises ``ApiError``."""
        has_begun, spoke = False, time.monotonic()
        while not self._cursor.done:
            if time.monotonic() - spoke > SILENT_SECONDS:
                spoke = time.monotonic()
                yield []
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), SILENT_SECONDS)
            self._changed.clear()
            if not has_begun and (has_begun := self._choice.count > 0):
                self.first_token = time.monotonic()
                await finish([] if self._streams else [self.request], self._changed)
            update = self._cursor.read()
            if self.request.error:
                raise failure(self.request)
            if update and (events := self._parser.feed(update.text, update.finish_reason)):
                self._has_reasoned |= events[0].kind == "reasoning"
                spoke = time.monotonic()
                yield events

    async def whole(self) -> list[Event]:
        return [event async for events in self.events() for event in events]

    @property
    def finish_reason(self) -> str:
        """As OpenAI names it."""
        reason = self._choice.finish_reason or "stop"
        return "tool_calls" if reason == "stop" and self._parser.has_called else reason

    @property
    def stop_string(self) -> str | None:
        return self._choice.stop_reason if isinstance(self._choice.stop_reason, str) else None

    @property
    def reasoning_tokens(self) -> int:
        """With those of its markers."""
        markers, pieces = self.shape.form.reasoning, self.request.pieces
        if not (self._has_reasoned and markers and pieces):
            return 0
        spelled = [pieces[token] for token in self._choice.sequence.tokens[self.request.prompt_length :]]
        before, closer, _ = b"".join(spelled).partition(markers.closer.encode())
        ends = list(itertools.accumulate(map(len, spelled)))
        return min(len(ends), 1 + bisect.bisect_left(ends, len(before + closer)))


def parsed_arguments(call: Call) -> Json:
    """Those of a call that was cut are left out, so that no client runs it with half a value."""
    parsed: Json = json.loads(call.arguments) if call.is_whole else {}
    return parsed


def named_event(data: Mapping[str, Any]) -> bytes:
    """A server-sent event, named by its type."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))
