"""A rank's output: all of it in its log, and line by line on the console, under its number."""

import re
import sys
import time
from pathlib import Path

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_LONGEST_LINE = 1 << 16
_PROMPT_SECONDS = 0.3
_TRACEBACK = b"Traceback (most recent call last)"


class RankOutput:
    """A traceback is held back for a moment, so that the one that caused a failure can be shown before the others."""

    def __init__(self, rank: int, path: Path) -> None:
        self.path = path
        self.last_error = ""
        self.lost_a_peer = False
        self._last_taken = 0.0
        self._log = path.open("ab", buffering=0)
        self._prefix = b"[rank %d] " % rank
        self._unfinished = {False: b"", True: b""}
        self._held: list[bytes] = []
        self._held_since = 0.0

    def take(self, data: bytes, is_error: bool) -> None:
        """No data means that the stream has ended."""
        self._log.write(data)
        self._last_taken = time.monotonic()
        text = self._unfinished[is_error] + data
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, rest = _LINE.findall(text[:cut]), text[cut:]
        if rest and (not data or len(rest) > _LONGEST_LINE):
            lines, rest = [*lines, rest + b"\n"], b""
        self._unfinished[is_error] = rest
        for line in lines:
            if is_error and line.strip():
                self.last_error = line.strip().decode(errors="replace")
                self.lost_a_peer |= b"PeerLost: " in line
            if is_error and _TRACEBACK in line and not self._held:
                self._held_since = time.monotonic()
                self._held.append(line)
            elif is_error and self._held:
                self._held.append(line)
            else:
                self._show([line], is_error)

    def show_prompt(self) -> None:
        """A line that stays unfinished may be waiting for an answer."""
        if self._unfinished[False] and time.monotonic() - self._last_taken > _PROMPT_SECONDS and sys.stdout.isatty():
            self._show([self._unfinished[False]], False)
            self._unfinished[False] = b""

    def release(self, older_than: float = 0.0) -> None:
        if self._held and time.monotonic() - self._held_since >= older_than:
            self._show(self._held, True)
            self._held = []

    def close(self) -> None:
        self._log.close()

    def _show(self, lines: list[bytes], is_error: bool) -> None:
        stream = sys.stderr if is_error else sys.stdout
        stream.buffer.write(b"".join(self._prefix + line for line in lines))
        stream.buffer.flush()
