"""A worker's life: it greets the caller's process, answers its commands, and ends when that process goes."""

import contextlib
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from abreast.core.errors import BackendError, one_line
from abreast.core.notices import hide_bars, logger
from abreast.runner.ranks import faults
from abreast.runner.ranks.brief import Brief
from abreast.runner.ranks.channel import Channel
from abreast.system import host
from abreast.system.children import PACKAGE, die_with_parent, package_digest

_BEATS = 16
"""In the time-out, and at least one a second."""


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole terminal, and is the caller's to handle
    die_with_parent()
    brief = Brief(**json.loads(sys.stdin.buffer.readline()))
    timeout = brief.options["distributed_timeout_seconds"]
    if brief.door is None:
        channel = Channel(socket.socket(fileno=brief.connection))
    else:
        try:
            channel = Channel(socket.create_connection((brief.door[0], brief.door[1]), timeout / 2))
        except OSError as error:
            sys.exit(
                f"it cannot reach the first host at {brief.door[0]}, port {brief.door[1]} ({error}). "
                "Open all TCP ports between the hosts"
            )
        channel.watch_link(timeout)
    channel.socket.settimeout(None)
    with contextlib.suppress(ConnectionError, TimeoutError):
        _Worker(brief, channel, min(1.0, timeout / _BEATS)).serve()
    os._exit(0)  # libraries that wait for their peers at exit are given no chance to


class _Worker(logging.Handler):
    """It is a log handler too, so that its notices reach the user through the caller's process."""

    def __init__(self, brief: Brief, channel: Channel, beat: float) -> None:
        super().__init__()
        self._brief, self._channel = brief, channel
        self._sending = threading.Lock()
        self._pulse: Callable[[], dict[str, Any]] = dict
        self._busy = False
        logger.handlers[:] = [self]
        hide_bars()
        threading.Thread(target=self._beat, args=(beat,), daemon=True).start()

    def serve(self) -> None:
        brief = self._brief
        address = self._channel.socket.getsockname()[0] if brief.door else brief.address
        who = {"rank": brief.rank, "token": brief.token, "host": socket.gethostname(), "address": address}
        self._send("hello", who | {"code": package_digest(), "package": str(PACKAGE), "cores": host.core_set()})
        rank = None
        while message := self._channel.receive():
            self._busy = True
            try:
                if rank is None:
                    rank = _make_rank(brief, address)
                    self._pulse = rank.pulse
                reply = "done", *rank.obey(message)
            except Exception as error:
                # It stays alive, so that the other ranks do not report its end as a fault of their own.
                reply = "failed", faults.describe(error), []
            self._busy = False
            self._send(*reply)

    def emit(self, record: logging.LogRecord) -> None:
        fix = getattr(record, "fix", "")
        self._send("notice", {"text": record.getMessage().removesuffix(fix).rstrip(), "fix": fix})

    def _send(self, *message: Any) -> None:
        with self._sending:
            self._channel.send(*message)

    def _beat(self, interval: float) -> None:
        """Only while it works, since nobody listens in between."""
        while True:
            time.sleep(interval)
            try:
                if self._busy:
                    self._send("pulse", self._pulse())
            except OSError:
                os._exit(0)


def _make_rank(brief: Brief, address: str | None) -> Any:
    try:
        from abreast.runner.ranks.rank import Rank
    except ImportError as error:
        raise BackendError(
            f"{sys.executable} lacks a library ({one_line(error)}). Install Abreast's dependencies on every host."
        ) from None
    return Rank(brief, address)
