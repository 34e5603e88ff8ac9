"""The server's log: all that the process has to say, on stderr, with times, as text or as JSON."""

import contextlib
import json
import logging
import shlex
import sys
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from abreast.core.notices import escaped, logger, progress_logger

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
"""Of the HTTP request that this task or thread works for."""


class _JsonFormatter(logging.Formatter):
    def entry(self, record: logging.LogRecord) -> dict[str, Any]:
        """A record may bring further ``fields``. A notice that has a ``fix`` counts as a warning."""
        entry = {
            "time": datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds"),
            "level": "WARNING" if getattr(record, "fix", "") else record.levelname,
            "logger": record.name,
            "message": record.getMessage().strip(),
            "request_id": REQUEST_ID.get(),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return {name: value for name, value in entry.items() if value is not None}

    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.entry(record), default=str)


class _TextFormatter(_JsonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        """A traceback is indented, so that no text in it can pass for an entry."""
        entry = self.entry(record)
        line = f"{entry['time']} {entry['level']} {entry['message']}"
        if "request_id" in entry:
            line += f" request_id={shlex.quote(entry['request_id'])}"
        return "\n    ".join(map(escaped, [line, *entry.get("traceback", "").splitlines()]))


@contextlib.contextmanager
def server_log(log_format: str) -> Iterator[None]:
    """Takes in notices, progress, other libraries' logs, Python's warnings, and the errors that end a thread."""
    from huggingface_hub.utils.logging import get_logger

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    with contextlib.ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        for each in (progress_logger, get_logger()):  # these have handlers of their own
            replace(each, "handlers", [])
            replace(each, "propagate", True)
        replace(warnings, "showwarning", _log_warning)
        replace(threading, "excepthook", _log_uncaught)
        replace(sys, "unraisablehook", _log_uncaught)
        yield


def _log_warning(message: Warning | str, category: type[Warning], filename: str, line: int, *_: object) -> None:
    logging.getLogger("py.warnings").warning("%s:%d: %s: %s", filename, line, category.__name__, message)


def _log_uncaught(caught: Any) -> None:
    if caught.exc_type is not SystemExit:
        name = threading.current_thread().name
        logger.error("an error was not handled in the thread %s.", name, exc_info=caught.exc_value)
