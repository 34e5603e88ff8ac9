"""A progress bar for a file or a pipe, which would keep every carriage return and cursor movement of a drawn one."""

import io
import logging
import re
from typing import TYPE_CHECKING, Any, NoReturn

from tqdm import tqdm

_INTERVAL_SECONDS = 5.0

if TYPE_CHECKING:
    _Bar = tqdm[NoReturn]
else:
    _Bar = tqdm


class LoggedBar(_Bar):
    """Logs a whole line where tqdm would redraw."""

    def __init__(self, logger: logging.Logger, **style: Any) -> None:
        self._logger, self._last = logger, ""
        style |= {"mininterval": _INTERVAL_SECONDS, "miniters": 0}
        figures = "{desc}: {percentage:.0f}% {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"
        style["bar_format"] = re.sub(r"\|\{bar.*?\}\| ?", "", style.get("bar_format", figures))
        super().__init__(file=io.StringIO(), **style)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        """tqdm gives a ``msg`` only to erase the bar."""
        if msg is None and (line := str(self)) != self._last:
            self._last = line
            self._logger.info("%s", line)
