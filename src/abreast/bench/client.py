"""One streamed request to an OpenAI-compatible server, timed."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from abreast.core.errors import ConfigError, one_line
from abreast.core.notices import notice
from abreast.system.openai_server import OpenAiServer, ServerError


@dataclass
class Outcome:
    """Times are in seconds from when the request was sent."""

    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str = ""


class Client:
    def __init__(self, base_url: str, headers: Mapping[str, str]) -> None:
        self._server = OpenAiServer(base_url, headers)
        self.url = self._server.url

    def models(self, timeout: float) -> list[dict[str, Any]]:
        """Waits up to ``timeout`` seconds for the server to answer. Empty if it lists no model."""
        deadline, waiting = time.monotonic() + timeout, False
        while True:
            try:
                return self._server.models(max(timeout, 1) if waiting else 1)
            except ServerError as error:
                if error.status in (401, 403):
                    raise ConfigError(f"{self.url} wants a key (HTTP {error.status}). Set OPENAI_API_KEY.") from None
                if error.status not in (0, 502, 503):  # llama.cpp's server, or a proxy, says these while a model loads
                    return []
                if time.monotonic() >= deadline:
                    raise ConfigError(
                        f"{self.url} cannot be reached ({error}). Start the server, or give its --base-url."
                    ) from None
            if not waiting:
                notice(f"waiting up to {timeout:g} s for {self.url}.")
            waiting = True
            time.sleep(0.5)

    def stream(self, path: str, body: Mapping[str, Any]) -> Outcome:
        outcome, began = Outcome(), time.perf_counter()
        try:
            for event in self._server.events(path, body):
                _record_event(event, outcome, began)
            if not outcome.arrivals:
                raise ServerError("a stream that holds no token")
        except (ServerError, TypeError, AttributeError) as error:
            outcome.error = one_line(error)
        outcome.output_tokens = outcome.output_tokens or len(outcome.arrivals)
        return outcome


def _record_event(event: Mapping[str, Any], outcome: Outcome, began: float) -> None:
    """A chunk that only names the role does not count as a token."""
    if usage := event.get("usage"):
        outcome.prompt_tokens, outcome.output_tokens = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
    choice = (event.get("choices") or [{}])[0]
    has_text = "text" in choice or any(value for name, value in (choice.get("delta") or {}).items() if name != "role")
    if has_text or (choice.get("finish_reason") and not outcome.arrivals):
        outcome.arrivals.append(time.perf_counter() - began)
