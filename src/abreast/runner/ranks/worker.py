"""A worker process. It registers with the caller's process, answers its commands, and ends when that process does."""

import contextlib
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from typing import Any, NoReturn

from abreast.core.errors import BackendError, one_line
from abreast.core.notices import hide_bars, logger
from abreast.distributed.network import LOOPBACK
from abreast.runner.ranks.channel import Channel, WorkerSpec
from abreast.runner.ranks.exceptions import describe_exception
from abreast.system import host
from abreast.system.children import PACKAGE, die_with_parent, package_digest

_HEARTBEATS = 16
"""How many are sent in the length of the time-out. There is at least one a second."""


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole terminal, and is the caller's to handle
    die_with_parent()
    spec = WorkerSpec(**json.loads(sys.stdin.buffer.readline()))
    timeout = spec.options["distributed_timeout_seconds"]
    if spec.listener is None:
        channel = Channel(socket.socket(fileno=spec.connection))
    else:
        ip, port = spec.listener
        try:
            channel = Channel(socket.create_connection((ip, port), timeout / 2))
        except OSError as error:
            sys.exit(f"it cannot reach the first host at {ip}, port {port} ({error}). Open all TCP ports to it")
        channel.keep_alive(timeout)
    channel.socket.settimeout(None)
    with contextlib.suppress(ConnectionError, TimeoutError):
        _CommandLoop(channel, min(1.0, timeout / _HEARTBEATS)).serve(spec)
    os._exit(0)  # at a normal exit, some libraries would wait for their peers


class _CommandLoop(logging.Handler):
    """It is a log handler too, so that its notices reach the user through the caller's process."""

    def __init__(self, channel: Channel, heartbeat_interval: float) -> None:
        super().__init__()
        self._channel, self._sending = channel, threading.Lock()
        self._rank: Any = None
        self._busy = False
        logger.handlers[:] = [self]
        hide_bars()
        threading.Thread(target=self._send_heartbeats, args=(heartbeat_interval,), daemon=True).start()

    def serve(self, spec: WorkerSpec) -> None:
        address = self._channel.socket.getsockname()[0] if spec.listener else LOOPBACK
        who = {"rank": spec.rank, "token": spec.token, "host": socket.gethostname(), "address": address}
        cores = f"{host.machine()} {host.cores()}"  # the same for all processes that share their cores
        self._send("register", who | {"code": package_digest(), "package": str(PACKAGE), "cores": cores})
        while message := self._channel.receive():
            self._busy = True
            try:
                self._rank = self._rank or _make_rank(spec, address)
                reply = "done", *self._rank.handle(message)
            except Exception as error:
                # It stays alive, so that the other ranks do not report its end as a fault of their own.
                reply = "failed", describe_exception(error), []
            self._busy = False
            self._send(*reply)

    def emit(self, record: logging.LogRecord) -> None:
        fix = getattr(record, "fix", "")
        self._send("notice", {"text": record.getMessage().removesuffix(fix).rstrip(), "fix": fix})

    def _send(self, *message: Any) -> None:
        with self._sending:
            self._channel.send(*message)

    def _send_heartbeats(self, interval: float) -> None:
        """Only during a command, since the caller's process does not read in between."""
        with contextlib.suppress(OSError):
            while True:
                time.sleep(interval)
                if self._busy:
                    self._send("heartbeat", self._rank.progress() if self._rank else {})
        os._exit(0)


def _make_rank(spec: WorkerSpec, address: str) -> Any:
    try:
        from abreast.runner.ranks.rank import Rank
    except ImportError as error:
        raise BackendError(
            f"{sys.executable} lacks a library ({one_line(error)}). Install Abreast's dependencies on every host."
        ) from None
    return Rank(spec, address)
