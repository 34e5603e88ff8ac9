"""One streamed request to an OpenAI-compatible server, timed."""

import contextlib
import http.client
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from abreast.core.errors import ConfigError, brief, one_line
from abreast.core.notices import notice

_TIMEOUT = 3600.0
_NETWORK_ERRORS = (OSError, ValueError, http.client.HTTPException)


@dataclass
class Outcome:
    """Times are in seconds from when the request was sent."""

    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str = ""


class Client:
    def __init__(self, base_url: str, headers: Mapping[str, str]) -> None:
        self.url, self._headers = base_url.rstrip("/").removesuffix("/v1"), headers
        try:
            self._parts = urlsplit(self.url)
            usable = self._parts.scheme in ("http", "https") and self._parts.hostname and self._parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ConfigError(f"{brief(base_url)} is no URL. Give one such as http://127.0.0.1:8000.")

    def _open(self, path: str, body: Any, timeout: float) -> http.client.HTTPConnection:
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(self._parts.hostname or "", self._parts.port, timeout=timeout)
        headers = {"Content-Type": "application/json", **self._headers}
        data = None if body is None else json.dumps(body).encode()
        connection.request("POST" if data else "GET", self._parts.path + path, data, headers)
        return connection

    def models(self, timeout: float) -> list[dict[str, Any]]:
        """Waits up to ``timeout`` seconds for the server to answer. Empty if it lists no model."""
        deadline, waiting = time.monotonic() + timeout, False
        while True:
            try:
                with contextlib.closing(self._open("/v1/models", None, max(timeout, 1) if waiting else 1)) as link:
                    response = link.getresponse()
                    text = response.read()
            except _NETWORK_ERRORS as error:
                if time.monotonic() >= deadline:
                    raise ConfigError(
                        f"{self.url} cannot be reached ({one_line(error)}). Start the server, or give its --base-url."
                    ) from None
                if not waiting:
                    notice(f"waiting up to {timeout:g} s for {self.url}.")
                waiting = True
                time.sleep(0.5)
                continue
            with contextlib.suppress(ValueError, KeyError, TypeError):
                return [entry for entry in json.loads(text)["data"] if "id" in entry]
            if response.status in (401, 403):
                raise ConfigError(f"{self.url} wants a key (HTTP {response.status}). Set OPENAI_API_KEY.")
            return []

    def stream(self, path: str, body: Mapping[str, Any]) -> Outcome:
        outcome, began, ended = Outcome(), time.perf_counter(), False
        try:
            with contextlib.closing(self._open(path, body, _TIMEOUT)) as connection:
                response = connection.getresponse()
                if response.status != 200:
                    raise ValueError(f"HTTP {response.status}: {response.read(2000).decode(errors='replace')}")
                for line in response:
                    data = line[5:].strip() if line.startswith(b"data:") else b""
                    ended |= data == b"[DONE]" or bool(data and _record_event(json.loads(data), outcome, began))
            if not (ended and outcome.arrivals):
                raise ValueError("the stream broke off, or the server does not stream")
        except (*_NETWORK_ERRORS, TypeError, AttributeError) as error:
            outcome.error = one_line(error)
        outcome.output_tokens = outcome.output_tokens or len(outcome.arrivals)
        return outcome


def _record_event(event: Mapping[str, Any], outcome: Outcome, began: float) -> bool:
    """Returns whether the event ends the reply. A chunk that only names the role does not count as a token."""
    if error := event.get("error"):
        raise ValueError(error.get("message", error) if isinstance(error, Mapping) else error)
    if usage := event.get("usage"):
        outcome.prompt_tokens, outcome.output_tokens = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
    choice = (event.get("choices") or [{}])[0]
    has_text = "text" in choice or any(value for name, value in (choice.get("delta") or {}).items() if name != "role")
    if has_text or (choice.get("finish_reason") and not outcome.arrivals):
        outcome.arrivals.append(time.perf_counter() - began)
    return bool(choice.get("finish_reason"))
