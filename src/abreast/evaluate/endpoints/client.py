"""Requests to an endpoint, paced and retried. No message holds the key."""

import contextlib
import email.utils
import http.client
import json
import random
import socket
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from abreast import __version__
from abreast.core.errors import BackendError, one_line
from abreast.core.notices import notice
from abreast.evaluate.endpoints.settings import EndpointSettings
from abreast.evaluate.provenance import without_secret

_FIRST_WAIT = 0.5
LONGEST_WAIT = 30.0
_LONGEST_PAUSE = 900.0
"""The longest Retry-After that is waited for."""
_NOTICED_PAUSE = 10.0
_LISTING_TIMEOUT = 30.0
_TRANSIENT = (408, 409, 425, 429)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_KEPT = "What was finished is kept: add --reuse to go on."


class Refused(Exception):
    """This request failed, and others may not."""

    def __init__(self, cause: str, status: int = 0) -> None:
        super().__init__(cause)
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """One would take the key to another place, and turn a POST into a GET."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Client:
    """Several threads may call it."""

    def __init__(self, settings: EndpointSettings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._next_start, self._paused_until, self._answers = 0.0, 0.0, 0
        self._reached = False
        proxies = dict.fromkeys(("http", "https"), settings.proxy) if settings.proxy else None
        direct = proxies is None and urlsplit(settings.url).hostname in _LOOPBACK
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if direct else proxies), _NoRedirects)
        self._headers = {"Content-Type": "application/json", "User-Agent": f"abreast/{__version__}"}
        self._headers |= {"Authorization": f"Bearer {settings.key}"} if settings.key else {}
        self._headers |= {"OpenAI-Organization": settings.organization} if settings.organization else {}

    def call(self, url: str, body: Mapping[str, Any] | None = None) -> Any:
        """Raises BackendError if the key is wrong, or none was answered during the retries."""
        answers, cause, status = self._answers, "", 0
        for attempt in range(self._settings.retries + 1):
            self._wait_for_turn()
            status, pause = 0, None
            try:
                answer = self._send(url, body)
            except urllib.error.HTTPError as error:
                self._reached = True
                status, cause, pause = error.code, self._cause(error), _retry_after(error.headers.get("Retry-After"))
            except (OSError, http.client.HTTPException) as error:
                reason = getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
                cause = self._clean(one_line(str(reason) or type(reason).__name__))
                if not self._reached and isinstance(reason, ConnectionRefusedError | socket.gaierror | ssl.SSLError):
                    raise BackendError(
                        f"{self._settings.url} cannot be reached ({cause}). Start the server, or check the URL."
                    ) from None
            else:
                with self._lock:
                    self._answers, self._reached = self._answers + 1, True
                return answer
            if pause:
                self._pause(pause)
            elif attempt < self._settings.retries:
                time.sleep(min(LONGEST_WAIT, _FIRST_WAIT * 2 ** min(attempt, 16)) * random.uniform(0.75, 1))
        cause = f"{self._settings.url} failed {self._settings.retries + 1} times ({cause})."
        if self._answers == answers and status != 500:  # which this one request may have caused
            raise BackendError(f"{cause} Check the server, or lower --concurrency. {_KEPT}")
        raise Refused(cause)

    def _send(self, url: str, body: Mapping[str, Any] | None) -> Any:
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), self._headers)
        with self._opener.open(request, timeout=self._settings.timeout if body else _LISTING_TIMEOUT) as response:
            data = response.read()
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            if not data.strip() or data.lstrip().startswith(b"{"):
                raise http.client.HTTPException("its answer broke off") from None
            raise Refused(f"{url} answers with something that is not JSON.") from None

    def _cause(self, error: urllib.error.HTTPError) -> str:
        """Raises unless the request is worth another try."""
        text = ""
        with error, contextlib.suppress(OSError, http.client.HTTPException):
            text = error.read(1 << 16).decode(errors="replace")
        if error.code in (401, 403):  # the body may quote a part of the key
            fault = "refuses the key" if self._settings.key else "wants a key"
            raise BackendError(
                f"{self._settings.url} {fault} (HTTP {error.code}). Set OPENAI_API_KEY, or give --api-key "
                "(for a judge, --judge-api-key)."
            ) from None
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            parsed = json.loads(text)
            text = str(parsed["message"] if "message" in parsed else parsed["error"]["message"])
        cause = f"HTTP {error.code}: {one_line(self._clean(text or str(error.reason)))}"
        if error.code in _TRANSIENT or (error.code >= 500 and error.code != 501):
            return cause
        raise Refused(f"{cause}.", error.code) from None

    def _clean(self, text: str) -> str:
        return without_secret(text, self._settings.key)

    def _pause(self, seconds: float) -> None:
        """For every thread, since the limit is the server's."""
        if seconds > _LONGEST_PAUSE:
            raise BackendError(f"{self._settings.url} asks for a pause of {seconds:.0f} s. {_KEPT}")
        with self._lock:
            now = time.monotonic()
            if seconds >= _NOTICED_PAUSE and now >= self._paused_until:
                notice(f"{self._settings.url} asks for a pause of {seconds:.0f} s.")
            self._paused_until = max(self._paused_until, now + seconds)

    def _wait_for_turn(self) -> None:
        while True:
            with self._lock:
                now = time.monotonic()
                if (left := max(self._paused_until, self._next_start) - now) <= 0:
                    self._next_start = now + (1 / self._settings.per_second if self._settings.per_second else 0)
                    return
            time.sleep(left)


def _retry_after(header: str | None) -> float | None:
    """Seconds, or a date."""
    with contextlib.suppress(ValueError, TypeError):
        return max(0.0, float(header or ""))
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(header or "").timestamp() - time.time())
    return None
