"""What every request passes through, outside all other middleware: key, origin, memory budget and disconnects."""

import asyncio
import contextlib
import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from abreast.server import bodies
from abreast.server.budget import Budget, RequestAccount
from abreast.server.connections import ABORT
from abreast.server.encoding import PIECE_BYTES
from abreast.server.errors import ApiError, api_of, from_no_room, route_path
from abreast.server.settings import ServerConfig
from abreast.system.reservations import CURRENT, NoRoom

CLEANUP = "abreast.cleanup"
"""The scope's ExitStack. It owns all that a request holds, and is closed however the request ends."""
_OPEN = ("", "/", "/health", "/ping", "/api/check_health", "/version", "/metrics", "/openapi.json", "/favicon.ico")
"""These routes and the chat page's files can be read without a key. All others need it."""


class Guard:
    def __init__(self, app: ASGIApp, config: ServerConfig, budget: Budget) -> None:
        self._app, self._config, self._budget = app, config, budget
        self._keys = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in config.api_key or ()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope["root_path"] = self._config.root_path  # routes then match with the prefix or without
        loop, abort = asyncio.get_running_loop(), scope["state"][ABORT]
        with contextlib.ExitStack() as scope[CLEANUP]:
            account = scope[CLEANUP].enter_context(
                RequestAccount(self._budget, lambda: loop.call_soon_threadsafe(abort))
            )
            scope[CLEANUP].callback(setattr, account, "abandoned", True)
            scope[CLEANUP].callback(CURRENT.reset, CURRENT.set(account))
            if unread := await self._admit(scope, receive, send, account):
                # Every body is JSON, whatever content type a plain `curl -d` sends.
                others = [pair for pair in scope["headers"] if pair[0] != b"content-type"]
                scope["headers"] = [*others, (b"content-type", b"application/json")]
                await self._serve(scope, unread, receive, send, account)

    async def _admit(self, scope: Scope, receive: Receive, send: Send, account: RequestAccount) -> list[bytes]:
        """The body, in a list that can let go of it. Empty if the request was refused, or its client has gone."""
        headers = Headers(scope=scope)
        try:
            self._check_origin(scope, headers)
            self._check_key(scope, headers)
            body = await bodies.read(headers, receive, self._config.max_body_size, account)
            return [] if body is None else [body]
        except (ApiError, NoRoom) as error:
            response = (from_no_room(error) if isinstance(error, NoRoom) else error).response(scope)
        with account.waiting_for_client():
            await response(scope, receive, send)
        return []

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
        path = route_path(scope)
        if not self._keys or (scope["method"] in ("GET", "HEAD") and (path in _OPEN or path.startswith("/static/"))):
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        given = [hashlib.sha256(it.strip().encode("latin-1")).digest() for it in keys]  # digests hide a key's length
        if not sum(hmac.compare_digest(one, own) for one in given for own in self._keys):
            header = "x-api-key: KEY" if api_of(scope) == "anthropic" else "Authorization: Bearer KEY"
            raise ApiError(
                f"The API key is missing or wrong. Send the header `{header}`.", None, 401, "invalid_api_key"
            )

    async def _serve(
        self, scope: Scope, unread: list[bytes], receive: Receive, send: Send, account: RequestAccount
    ) -> None:
        """Cancels the work when the client disconnects, in whatever phase. No inner middleware can hide that."""
        answered = False
        disconnect = asyncio.ensure_future(receive())

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await asyncio.shield(disconnect)

        async def write(message: Message) -> None:
            with account.waiting_for_client():
                await send(message)
            account.moved(len(message.get("body", b"")))

        async def answer(message: Message) -> None:
            nonlocal answered
            # uvicorn takes a body of any size into its buffer, and waits for the client only before the next.
            if len(body := message.get("body", b"")) > 2 * PIECE_BYTES:
                for start in range(0, len(body), PIECE_BYTES):
                    await write({**message, "body": body[start : start + PIECE_BYTES], "more_body": True})
                message = {**message, "body": b""}
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await write(message)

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
