"""One-line notices and progress bars. Both go to stderr, and follow the level of the ``abreast`` logger."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger("abreast")
progress_logger = logging.getLogger("abreast.progress")
"""Gets a bar's lines when stderr is not a terminal. They are no notices, so they are not passed on to ``logger``."""
_bars = True
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """With its control characters spelled out, so that it can neither start a line nor command a terminal."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


class _ConsoleHandler(logging.Handler):
    """Writes to the current stderr, unless the program's own logging already reaches the console."""

    def __init__(self, owner: logging.Logger, prefix: str) -> None:
        super().__init__()
        self._owner, self._prefix = owner, prefix

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", self) for handler in logging.getLogger().handlers]
        if sys.stderr is not None and not (self._owner.propagate and (sys.stderr in streams or sys.stdout in streams)):
            print(f"{self._prefix}{escaped(record.getMessage())}\n", end="", file=sys.stderr, flush=True)


logger.addHandler(_ConsoleHandler(logger, "abreast: "))
progress_logger.addHandler(_ConsoleHandler(progress_logger, ""))
progress_logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def notice(message: str, fix: str = "") -> None:
    """One that has a ``fix`` is of something that works less well than it could."""
    logger.info("%s", " ".join(f"{message} {fix}".rstrip().splitlines()), extra={"fix": fix})


@contextlib.contextmanager
def each_once() -> Iterator[None]:
    """For a command that opens a model, or judges an option, several times."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def hide_bars() -> None:
    """For a process that has no terminal of its own."""
    global _bars
    _bars = False


def progress(label: str, total: int, *, show: bool = True, delay: float = 1.0, **style: Any) -> "tqdm[NoReturn]":
    """A bar that appears once the work has taken ``delay`` seconds. Without a terminal, it is a line now and then."""
    from tqdm import tqdm

    from abreast.core.logged_bar import LoggedBar

    shown = show and _bars and logger.isEnabledFor(logging.INFO)
    style |= {"desc": label, "total": total, "delay": delay, "disable": not shown}
    if sys.stderr and sys.stderr.isatty():
        return tqdm(dynamic_ncols=True, **style)
    return LoggedBar(progress_logger, **style)
