"""Reads and parses a request's body, each step only once the budget has room for it."""

import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import Receive

from abreast.core.sizes import format_size
from abreast.server.budget import RequestAccount
from abreast.server.errors import ApiError
from abreast.server.threads import in_thread
from abreast.text.json_size import character_bytes, structure_bytes

_WAITING_BYTES = 32 << 10
"""Its connection, its headers and its task."""
_WORKING_BYTES = 96 << 10
"""Its thread, and later the pieces of its reply that are on their way."""
_UNREAD_BYTES = 96 << 10
"""What uvicorn reads of a body without being asked."""
_TEXT_COPIES = 3
"""The decoded body and its parsed strings; later those strings, and the parts and the whole of a rendered prompt."""
_SMALL_BYTES = 32 << 10


async def read(headers: Headers, receive: Receive, limit: int, account: RequestAccount) -> bytes | None:
    """None if the client has gone."""
    declared, size, chunks, more = int(headers.get("content-length") or 0), 0, [], True
    covered = declared if declared <= limit else 0
    if covered or "transfer-encoding" in headers:  # without a body, as for /health, a request is never refused
        account.take_now(_WAITING_BYTES + min(covered or limit, _UNREAD_BYTES))
        await account.reserve_for_body(_WORKING_BYTES + (1 + _TEXT_COPIES) * covered)
    while more and max(declared, size) <= limit:
        with account.waiting_for_client():
            message = await receive()
        if message["type"] == "http.disconnect":
            return None
        chunks.append(message.get("body", b""))
        account.moved(len(chunks[-1]))
        size, more = size + len(chunks[-1]), message.get("more_body", False)
        if len(chunks) > 1 and len(chunks[-2]) < _SMALL_BYTES // 32:  # each chunk has an overhead
            chunks[-2:] = [chunks[-2] + chunks[-1]]
        if covered < size <= limit:
            await account.reserve_for_body((1 + _TEXT_COPIES) * (size - covered))
            covered = size
    if max(declared, size) > limit:
        raise ApiError(f"The body is over {format_size(limit)}. Send less, or raise --max-body-size.", status=413)
    body = b"".join(chunks)
    chunks.clear()

    def rest() -> int:
        return _TEXT_COPIES * size * (character_bytes(body) - 1) + structure_bytes(body)

    await account.reserve_for_body(rest() if size < _SMALL_BYTES else await in_thread(rest))
    return body


class _Request(Request):
    async def json(self) -> Any:
        body = await self.body()
        if len(body) < _SMALL_BYTES:
            return json.loads(body)
        # The parser holds the GIL from start to end, unless it has Python functions to call.
        hooks: dict[str, Any] = {"object_hook": lambda it: it, "parse_int": lambda it: int(it)}
        return await in_thread(lambda: json.loads(body, parse_float=lambda it: float(it), **hooks))


class Route(APIRoute):
    """Parses a large body off the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            return await handler(_Request(request.scope, request.receive))

        return handle
