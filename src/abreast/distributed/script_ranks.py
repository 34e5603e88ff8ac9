"""Runs a script's ranks on this host, shows their output, and reports the first that fails."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, BinaryIO

from abreast.core.errors import ConfigError
from abreast.system.children import die_with_parent, how_it_ended
from abreast.system.supervisor import Child, Supervisor

LAUNCHED, SEGMENT = "ABREAST_LAUNCHED", "ABREAST_SEGMENT"
"""Variables that tell a script that this launcher started it, and which file is the shared memory, if any."""
_GRACE = 1.0
"""Seconds for the other ranks to fail by themselves, once one has."""
_PROMPT_SECONDS = 0.3


class _ScriptRank(Child):
    """All its output goes to its log, and line by line to the console, after its number."""

    def __init__(self, rank: int, log: BinaryIO) -> None:
        super().__init__(rank)
        self.log = log
        self.lost_a_peer = False
        self._traceback: list[bytes] = []
        """Held back for a moment, so that the one that caused a failure can be shown before the others."""
        self._traceback_time = self._output_time = 0.0

    def on_data(self, data: bytes, stream: str) -> None:
        self.log.write(data)
        self._output_time = time.monotonic()
        super().on_data(data, stream)

    def on_line(self, line: bytes, stream: str) -> None:
        self.lost_a_peer |= stream == "stderr" and b"PeerLost: " in line
        if stream == "stderr" and (self._traceback or b"Traceback (most recent call last)" in line):
            self._traceback_time = self._traceback_time if self._traceback else time.monotonic()
            self._traceback.append(line)
        else:
            self._show(line, stream)

    def show_prompt(self) -> None:
        """A line that stays unfinished may be waiting for an answer."""
        if self.unfinished["stdout"] and time.monotonic() - self._output_time > _PROMPT_SECONDS and sys.stdout.isatty():
            self._show(self.unfinished["stdout"], "stdout")
            self.unfinished["stdout"] = b""

    def show_traceback(self, older_than: float = 0.0) -> None:
        while self._traceback and time.monotonic() - self._traceback_time >= older_than:
            self._show(self._traceback.pop(0), "stderr")

    def _show(self, line: bytes, stream: str) -> None:
        console = getattr(sys, stream).buffer
        console.write(b"[rank %d] " % self.rank + line)
        console.flush()


def identify(segment: int) -> str:
    """Tells the segment from another file with the same descriptor, in a process that did not inherit it."""
    with contextlib.suppress(OSError):
        status = os.fstat(segment)
        return f"{segment}:{status.st_dev}:{status.st_ino}"
    return ""


def run_ranks(command: list[str], variables: dict[int, dict[str, Any]], logs: Path, share_memory: bool) -> int:
    """Runs each rank with its ``variables``, and ends all when one fails. Returns the exit status."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    with Supervisor(share_memory) as supervisor:
        try:
            logs.mkdir(parents=True, exist_ok=True)
            files = {rank: supervisor.enter_context((logs / f"workerlog.{rank}").open("ab", 0)) for rank in variables}
        except OSError as error:
            raise ConfigError(f"The logs cannot go to {logs} ({error.strerror}). Choose another --log-dir.") from None
        ranks = {rank: _ScriptRank(rank, file) for rank, file in files.items()}
        inherited = {name: value for name, value in os.environ.items() if name != SEGMENT} | {LAUNCHED: "1"}
        inherited |= {} if supervisor.segment is None else {SEGMENT: identify(supervisor.segment)}
        for rank, child in ranks.items():
            environment = inherited | {name: str(value) for name, value in variables[rank].items()}
            stdin = None if rank == min(ranks) else DEVNULL
            supervisor.start(child, command, stdin=stdin, stderr=PIPE, env=environment, preexec_fn=die_with_parent)
        while supervisor.running and not supervisor.failed and not signals:
            for child in ranks.values():
                child.show_prompt()
                child.show_traceback(older_than=3 * _GRACE)
            supervisor.poll()
        supervisor.wait(_GRACE, unless=lambda: bool(signals))
        failed = [ranks[rank] for rank in supervisor.failed]
        if not signals:
            supervisor.terminate(3 * _GRACE)
        return _forward_signal(supervisor, signals) if signals else _report(failed, list(ranks.values()))


def _forward_signal(supervisor: Supervisor, signals: list[int]) -> int:
    """Passes the signal on, and gives the ranks a little time to finish. A second signal ends that wait."""
    from_keyboard = False
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:  # which sends Ctrl-C to the ranks itself
        from_keyboard = signals[0] == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    if not from_keyboard:
        supervisor.send_signal(signals[0])
    supervisor.wait(5 * _GRACE, unless=lambda: len(signals) > 1)
    return 128 + signals[0]


def _report(failed: list[_ScriptRank], ranks: list[_ScriptRank]) -> int:
    """``failed`` has the ranks that failed by themselves, in the order that they did."""
    if not failed:
        for child in ranks:
            child.show_traceback()
        return 0
    # A rank that failed because it lost another did not cause the failure, even if it ended first.
    first = min(failed, key=lambda child: child.lost_a_peer)
    status = first.process.returncode
    first.show_traceback()
    print(f"abreast: error: rank {first.rank} {how_it_ended(status)}. Its log is {first.log.name}.", file=sys.stderr)
    for other in ranks:
        if other is not first and other.process.returncode:
            fate = f"also failed: {other.last_line['stderr']}" if other in failed else "was stopped."
            print(f"  rank {other.rank} {fate}", file=sys.stderr)
    return status if status > 0 else 128 - status
