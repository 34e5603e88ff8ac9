"""Requests to an OpenAI-compatible server, each on a connection of its own. None is retried or redirected."""

import contextlib
import http.client
import json
from collections.abc import Generator, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from abreast.core.errors import ConfigError, brief, one_line, printable

_STREAM_TIMEOUT = 3600.0
_LONGEST_ERROR = 1 << 16
_SHORTEST_KEY = 6
"""A shorter one, such as x or EMPTY, may be a part of other words."""


class ServerError(Exception):
    """Its text is a clause for a message, and never holds the key."""

    def __init__(self, cause: str, status: int = 0) -> None:
        """``status`` is 0 if the server gave no answer, or broke it off."""
        super().__init__(cause)
        self.status = status


class OpenAiServer:
    def __init__(self, base_url: str, headers: Mapping[str, str]) -> None:
        """The URL may end in /v1, or in a route below that."""
        url = base_url.rstrip("/")
        for ending in ("/completions", "/chat", "/models", "/v1"):
            url = url.removesuffix(ending) if "/v1" in url else url
        self.url, self._headers = url, {"Content-Type": "application/json", **headers}
        try:
            self._parts = urlsplit(self.url)
            usable = self._parts.scheme in ("http", "https") and self._parts.hostname and self._parts.port != 0
        except ValueError:
            usable = False
        if "@" in url or "?" in url:
            raise ConfigError("The server's URL holds a password or a query, which would not be sent. Leave that out.")
        if not usable:
            raise ConfigError(f"{brief(base_url)} is no URL. Give one such as http://127.0.0.1:8000.")
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise ConfigError("The key or a header has a line break, or a character that is not ASCII. Copy it again.")

    def models(self, timeout: float) -> list[dict[str, Any]]:
        """Empty if the answer lists none."""
        listing = self.call("/v1/models", None, timeout)
        with contextlib.suppress(KeyError, TypeError):
            return [entry for entry in listing["data"] if isinstance(entry["id"], str)]
        return []

    def call(self, path: str, body: Mapping[str, Any] | None, timeout: float) -> Any:
        """The answer, or None if it is not JSON. Without a body it is a GET."""
        with self._response(path, body, timeout) as response:
            return _json(response.read())

    def events(self, path: str, body: Mapping[str, Any]) -> Generator[dict[str, Any], None, None]:
        """The chunks of a streamed reply. Closing the generator hangs up, which stops the server's work."""
        ended = False
        with self._response(path, body, _STREAM_TIMEOUT) as response:
            for line in response:
                if not (data := line[5:].strip() if line.startswith(b"data:") else b""):
                    continue
                if data == b"[DONE]":
                    return
                if not isinstance(event := _json(data), dict):
                    raise ServerError("a chunk that is not a JSON object")
                if event.get("error"):
                    raise ServerError(self._message(data))
                ended |= any(choice.get("finish_reason") for choice in event.get("choices") or ())
                yield event
        if not ended:
            raise ServerError("the stream broke off, or the server does not stream")

    @contextlib.contextmanager
    def _response(self, path: str, body: Any, timeout: float) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        data = None if body is None else json.dumps(body).encode()
        try:
            with contextlib.closing(kind(self._parts.hostname or "", self._parts.port, timeout=timeout)) as connection:
                connection.request("POST" if data else "GET", self._parts.path + path, data, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        moved = response.getheader("Location")
                        said = f"it has moved to {moved}".encode() if moved else response.read(_LONGEST_ERROR)
                        cause = self._message(said or response.reason.encode())
                        raise ServerError(f"HTTP {response.status}: {cause}", response.status)
                    yield response
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ServerError(printable(one_line(error))) from None

    def _message(self, body: bytes) -> str:
        """Of an error's body, in the shapes of OpenAI, vLLM and Ollama."""
        found = _json(body)
        for key in ("error", "message"):
            found = found.get(key, found) if isinstance(found, dict) else found
        text = found if isinstance(found, str) else body.decode(errors="replace")
        key = self._headers.get("Authorization", "").rpartition(" ")[2]
        return printable(one_line(text.replace(key, "***") if len(key) >= _SHORTEST_KEY else text, 400))


def _json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None
