"""Runs a script's processes: logs each, ends all when one fails, and shows that one's error first."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from abreast.core.errors import ConfigError
from abreast.distributed.output import RankOutput
from abreast.distributed.segment import LAUNCHED, SEGMENT, identify, mark_ended, new_segment
from abreast.system.children import die_with_parent, how_it_ended, reserve_standard_streams

_TICK = 0.05
_GRACE = 1.0
"""Seconds for the others to fail by themselves, and then for them to end when asked."""


class _Process:
    def __init__(self, rank: int, child: "subprocess.Popen[bytes]", output: RankOutput) -> None:
        self.rank, self.child, self.output = rank, child, output

    def signal(self, number: int) -> None:
        """Also the processes that it started, such as Python under a shell script."""
        if self.child.poll() is None:
            with contextlib.suppress(psutil.Error):
                own = psutil.Process(self.child.pid)
                for each in (*own.children(recursive=True), own):
                    each.send_signal(number)


def supervise(
    command: Sequence[str], variables: Mapping[int, Mapping[str, object]], logs: Path, share_memory: bool
) -> int:
    """``variables`` has an entry for each rank of this host. Returns the exit status."""
    asked: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: asked.append(number))
    reserve_standard_streams()
    segment = new_segment() if share_memory else None
    inherited = {name: value for name, value in os.environ.items() if name != SEGMENT} | {LAUNCHED: "1"}
    inherited |= {} if segment is None else {SEGMENT: identify(segment)}
    processes: list[_Process] = []
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        try:
            logs.mkdir(parents=True, exist_ok=True)
            outputs = {rank: RankOutput(rank, logs / f"workerlog.{rank}") for rank in variables}
        except OSError as error:
            raise ConfigError(f"The logs cannot go to {logs} ({error.strerror}). Choose another --log-dir.") from None
        for rank, output in outputs.items():
            stack.callback(output.close)
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL if processes else None,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=inherited | {name: str(value) for name, value in variables[rank].items()},
                pass_fds=[] if segment is None else [segment],
                preexec_fn=die_with_parent,
            )
            processes.append(_Process(rank, stack.enter_context(child), output))
            stack.callback(processes[-1].signal, signal.SIGKILL)
            for pipe, is_error in ((child.stdout, False), (child.stderr, True)):
                selector.register(pipe or 0, selectors.EVENT_READ, (output, is_error))
        failed = _watch(processes, selector, segment, asked)
        return _let_finish(processes, selector, asked) if asked else _report(failed, processes)


def _pump(selector: selectors.BaseSelector, wait: float) -> bool:
    events = selector.select(wait)
    for key, _ in events:
        output, is_error = key.data
        data = os.read(key.fd, 1 << 16)
        output.take(data, is_error)
        if not data:
            selector.unregister(key.fileobj)
    return bool(events)


def _watch(
    processes: list[_Process], selector: selectors.BaseSelector, segment: int | None, asked: list[int]
) -> list[_Process]:
    """Until all have ended, or a signal comes. Returns those that failed by themselves, in the order that they did."""
    running, failed, signals, deadline = list(processes), [], [signal.SIGKILL, signal.SIGTERM], None
    while running and not asked:
        _pump(selector, _TICK)
        for process in [process for process in running if process.child.poll() is not None]:
            running.remove(process)
            if segment is not None:
                mark_ended(segment, process.rank)
            if process.child.returncode and len(signals) == 2:
                failed.append(process)
                deadline = deadline or time.monotonic() + _GRACE
        if not failed:
            for process in processes:
                process.output.show_prompt()
                process.output.release(older_than=3 * _GRACE)
        elif signals and deadline and time.monotonic() > deadline:
            number, deadline = signals.pop(), time.monotonic() + 3 * _GRACE
            for process in running:
                process.signal(number)
    deadline = time.monotonic() + _GRACE  # a process that they started may hold the pipes open
    while _pump(selector, 0) and time.monotonic() < deadline:
        pass
    return failed


def _let_finish(processes: list[_Process], selector: selectors.BaseSelector, asked: list[int]) -> int:
    """Passes the signal on, and waits a little. A second one ends the wait."""
    from_keyboard = False
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:  # which sends Ctrl-C to the ranks itself
        from_keyboard = asked[0] == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    for process in () if from_keyboard else processes:
        process.signal(asked[0])
    deadline = time.monotonic() + 5 * _GRACE
    while selector.get_map() and len(asked) == 1 and time.monotonic() < deadline:
        _pump(selector, _TICK)
    return 128 + asked[0]


def _report(failed: list[_Process], processes: list[_Process]) -> int:
    if not failed:
        for process in processes:
            process.output.release()
        return 0
    # A rank that only missed another did not cause the failure, even if it ended first.
    first = min(failed, key=lambda process: process.output.lost_a_peer)
    status = first.child.returncode
    first.output.release()
    lines = [f"abreast: error: rank {first.rank} {how_it_ended(status)}. Its log is {first.output.path}."]
    for other in processes:
        if other is not first and other.child.returncode:
            fate = f"also failed: {other.output.last_error}" if other in failed else "was stopped."
            lines.append(f"  rank {other.rank} {fate}")
    print("\n".join(lines), file=sys.stderr)
    return status if status > 0 else 128 - status
