"""One-line notices and progress bars. Both go to stderr, and follow the level of the ``abreast`` logger."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger("abreast")
_bars = True
_LOGGED_INTERVAL = 5.0


class _ConsoleHandler(logging.Handler):
    """Writes to the current stderr, unless the program's own logging already reaches the console."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", self) for handler in logging.getLogger().handlers]
        if sys.stderr is not None and not (logger.propagate and (sys.stderr in streams or sys.stdout in streams)):
            print(f"abreast: {record.getMessage()}", file=sys.stderr, flush=True)


logger.addHandler(_ConsoleHandler())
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
    """A bar that appears once the work has taken ``delay`` seconds."""
    from tqdm import tqdm

    if not (sys.stderr and sys.stderr.isatty()):  # a log keeps every redrawing
        style["mininterval"] = _LOGGED_INTERVAL
    shown = show and _bars and logger.isEnabledFor(logging.INFO)
    return tqdm(desc=label, total=total, delay=delay, disable=not shown, dynamic_ncols=True, **style)
