"""The supervisor that runs both the engine's workers and the ranks of a script."""

import itertools
import os
import signal
import subprocess

import psutil

from abreast.system import polling
from abreast.system.supervisor import ENDED, Child, Supervisor


class Recorded(Child):
    def __init__(self, rank):
        super().__init__(rank)
        self.lines = []

    def on_line(self, line, stream):
        self.lines.append((stream, line))


def start(supervisor, *scripts):
    children = [Recorded(rank) for rank in range(len(scripts))]
    for child, script in zip(children, scripts, strict=True):
        supervisor.start(child, ["sh", "-c", script], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
    return children


def test_output_is_cut_into_lines_however_it_arrives():
    child = Recorded(0)
    for data in (b"on", b"e\ntwo\r\n10%\r2", b"0%\r\n\n", b"x" * 70_000, b"last", b""):
        child.on_data(data, "stdout")
    wanted = [b"one\n", b"two\r\n", b"10%\r", b"20%\r\n", b"\n", b"x" * 70_000 + b"\n", b"last\n"]
    assert [line for _, line in child.lines] == wanted


def test_an_exit_is_noticed_with_its_last_words_and_marked_in_the_segment():
    with Supervisor(share_memory=True) as supervisor:
        sleeper, failing = start(supervisor, "exec sleep 600", "printf out; echo cause >&2; echo >&2; exit 3")
        failing.process.wait(30)
        supervisor.poll()
        assert failing.ended.is_set() and supervisor.failed == [1] and supervisor.running == [sleeper]
        assert failing.last_line == {"stdout": "out", "stderr": "cause"}
        assert list(memoryview(os.pread(supervisor.segment, 16, 0)).cast("q")) == [0, ENDED]
    assert sleeper.process.returncode == -signal.SIGKILL


def test_a_child_that_ignores_sigterm_is_killed_after_the_grace(monkeypatch):
    with Supervisor(share_memory=False) as supervisor:
        children = start(supervisor, "echo ready; exec sleep 600", "trap '' TERM; echo ready; exec sleep 600")
        supervisor.wait(30, unless=lambda: all(child.lines for child in children))
        monkeypatch.setattr(polling, "clock", itertools.count(step=60).__next__)
        supervisor.terminate(grace=600)
        assert [child.process.wait(30) for child in children] == [-signal.SIGTERM, -signal.SIGKILL]


def test_a_descendant_that_has_just_ended_does_not_keep_the_signal_from_the_others(monkeypatch):
    ended = psutil.Popen(["true"])
    ended.wait(30)
    with Supervisor(share_memory=False) as supervisor, psutil.Popen(["sleep", "10"]) as living:
        start(supervisor, "exec sleep 600")
        monkeypatch.setattr(psutil.Process, "children", lambda self, recursive: [ended, living])
        supervisor.send_signal(signal.SIGKILL)
        assert living.wait(30) == -signal.SIGKILL
