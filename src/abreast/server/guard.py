"""What every request passes through, outside all other middleware: the key, the origin, the size, and disconnects."""

import asyncio
import contextlib
import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from abreast.core.sizes import format_size
from abreast.server.errors import ApiError
from abreast.server.settings import ServerConfig

CLEANUP = "abreast.cleanup"
"""The scope's ExitStack. It owns all that a request holds, and is closed however the request ends."""
_OPEN = ("", "/", "/health", "/ping", "/api/check_health", "/version", "/metrics", "/openapi.json", "/favicon.ico")
"""These routes and the chat page's files can be read without a key. All others need it."""


class Guard:
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config
        self._keys = [hashlib.sha256(key.encode()).digest() for key in config.api_key or ()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            self._check_origin(scope, headers)
            self._check_key(scope, headers)
            body = await self._read(headers, receive)
        except ApiError as error:
            await error.response()(scope, receive, send)
            return
        if body is not None:
            # Every body is JSON, whatever content type a plain `curl -d` sends.
            others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
            scope["headers"] = [*others, (b"content-type", b"application/json")]
            scope["root_path"] = self._config.root_path  # routes then match with the prefix or without
            with contextlib.ExitStack() as scope[CLEANUP]:
                await self._serve(scope, body, receive, send)

    def _check_origin(self, scope: Scope, headers: Headers) -> None:
        """A browser sends some requests without asking first, so leaving out the CORS headers would not stop them."""
        origin, allowed = headers.get("origin"), self._config.allowed_origins or ()
        if scope["method"] in ("GET", "HEAD") or origin is None or origin in allowed or "*" in allowed:
            return
        with contextlib.suppress(ValueError):
            if headers.get("sec-fetch-site") == "same-origin" or urlsplit(origin).netloc == headers.get("host"):
                return
        raise ApiError("Pages of other origins may not call this server. Start it with --allowed-origins.", status=403)

    def _check_key(self, scope: Scope, headers: Headers) -> None:
        path = scope["path"].removeprefix(self._config.root_path)
        if not self._keys or (scope["method"] in ("GET", "HEAD") and (path in _OPEN or path.startswith("/static/"))):
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = hashlib.sha256(key.strip().encode("latin-1")).digest()  # digests hide the length of a key
        if not (sum(hmac.compare_digest(given, own) for own in self._keys) and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client has gone."""
        limit, body, more = self._config.max_body_size, bytearray(), True
        declared = int(headers.get("content-length") or 0)
        while more and max(declared, len(body)) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if max(declared, len(body)) > limit:
            raise ApiError(f"The body is over {format_size(limit)}. Send less, or raise --max-body-size.", status=413)
        return bytes(body)

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Cancels the work when the client disconnects, in whatever phase. No inner middleware can hide that."""
        unread, answered = [body], False
        disconnect = asyncio.ensure_future(receive())

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await asyncio.shield(disconnect)

        async def answer(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        work = asyncio.ensure_future(self._app(scope, replay, answer))
        try:
            await asyncio.wait((work, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if answered or work.done():
                await work
        finally:
            disconnect.cancel()
            if work.cancel():
                await asyncio.wait((work,))
                work.cancelled() or work.exception()  # drop its error, since no client is left to get it
