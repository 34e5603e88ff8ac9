"""The outermost layer of the app. It gives each request an id, and logs and counts it once it has ended."""

import logging
import re
import time
import uuid
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from abreast.distributed.network import show
from abreast.server.errors import ApiError, api_of
from abreast.server.logs import REQUEST_ID
from abreast.server.settings import ServerConfig

ID_HEADER = "x-request-id"
_USABLE_ID = re.compile(r"[ -~]{1,200}")
_LOGGED_CHARACTERS = 200
_CLIENT_LEFT = 499
"""nginx's status for a request whose client left before any answer."""
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_SECONDS = (0.01, 0.05, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_logger = logging.getLogger("abreast.access")


class Access:
    def __init__(
        self, app: ASGIApp, routes: Sequence[BaseRoute], config: ServerConfig, registry: CollectorRegistry
    ) -> None:
        self._app, self._root_path = app, config.root_path
        self._routes = [route for route in routes if isinstance(route, Route)]
        self._logs = not config.disable_uvicorn_access_log and config.uvicorn_log_level in ("info", "debug", "trace")
        labels = ["handler", "method"]
        self._requests = Counter("http_requests", "HTTP requests.", [*labels, "status", "code"], registry=registry)
        self._durations = Histogram(
            "http_request_duration_seconds", "To the end of the reply.", labels, registry=registry, buckets=_SECONDS
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get(ID_HEADER, "").strip()
        request_id = given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        REQUEST_ID.set(request_id)  # for the rest of this task, in which uvicorn logs any error that is raised here
        began, status, complete = time.monotonic(), 0, False

        async def answer(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status, message = message["status"], _with_id(message, request_id, scope)
            complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, answer)
        except BaseException as error:  # or a cancellation, once the time to drain is over
            if not status:
                failed = ApiError("The server failed. Its log has the cause, under this request's id.", status=500)
                stopped = ApiError("The server is shutting down. Try again.", status=503)
                await (failed if isinstance(error, Exception) else stopped).response(scope)(scope, receive, answer)
            raise
        finally:
            seconds = time.monotonic() - began
            self._count(scope, status or _CLIENT_LEFT, seconds)
            if self._logs:
                _log(scope, status or _CLIENT_LEFT, seconds, complete)

    def _count(self, scope: Scope, status: int, seconds: float) -> None:
        """No label holds a client's own text, so the number of series is bounded."""
        path = scope["path"].removeprefix(self._root_path)
        handler = next((route.path for route in self._routes if route.path_regex.match(path)), "none")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._requests.labels(handler, method, f"{status // 100}xx", status).inc()
        self._durations.labels(handler, method).observe(seconds)


def _with_id(start: Message, request_id: str, scope: Scope) -> Message:
    """A header that the operator's middleware has set stays. Anthropic's clients read one of another name."""
    headers = list(start.get("headers", ()))
    present = {name.lower() for name, _ in headers}
    names = [ID_HEADER.encode(), *([b"request-id"] if api_of(scope) == "anthropic" else [])]
    return {**start, "headers": headers + [(name, request_id.encode()) for name in names if name not in present]}


def _log(scope: Scope, status: int, seconds: float, complete: bool) -> None:
    """Without the query, in which some clients send their key."""
    address = show(scope["client"]) if scope.get("client") else "-"
    given = address, scope["method"], scope["raw_path"].decode("latin-1")
    client, method, path = (text[:_LOGGED_CHARACTERS] for text in given)
    fields = {"client": client, "method": method, "path": path, "status": status}
    fields |= {"seconds": round(seconds, 3), "complete": complete}
    ending = "" if complete else " (cut short)"
    _logger.info("%s %s %s %d %.3f s%s", client, method, path, status, seconds, ending, extra={"fields": fields})
