"""Runs checks in worker processes, so that a crash or a hang costs one check. Each compiles on a core of its own."""

import contextlib
import itertools
import json
import math
import os
import select
import signal
import subprocess
import sys
import time

from abreast.system.children import how_it_ended

from gpu_check.suites import TESTS

HANG_SECONDS = 200
_TAIL = 4000


class Worker:
    """It reads checks from its standard input, and writes facts and results to a pipe, as lines of JSON."""

    def __init__(self, folder, rehearsal):
        folder.mkdir()
        self.check, self.began, self._log, self._unread, self._read_from = None, 0.0, folder / "log", b"", 0
        self.pipe, theirs = os.pipe()
        paths = [TESTS.parent / "src", TESTS, TESTS.parent / "benchmarks", os.environ.get("PYTHONPATH", TESTS)]
        variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TMPDIR": str(folder), "HF_HUB_OFFLINE": "1"}
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
        variables |= {"TRITON_INTERPRET": str(int(rehearsal)), "TEARDOWN_CUPTI": "0"}  # a teardown can break graphs
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gpu_check.worker", str(theirs)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs],
                env=os.environ | variables,
                start_new_session=True,
            )
        os.close(theirs)

    def give(self, check, facts):
        self.check, self.began, self._read_from = check, time.monotonic(), self._log.stat().st_size
        with contextlib.suppress(BrokenPipeError):  # its end is seen next
            os.write(
                self._process.stdin.fileno(), json.dumps([check.function, check.arguments, facts]).encode() + b"\n"
            )

    def messages(self):
        """None once it has ended."""
        if not (data := os.read(self.pipe, 1 << 20)):
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        return list(map(json.loads, lines))

    def output(self):
        return self._log.read_bytes()[self._read_from :].decode(errors="replace")[-_TAIL:]

    def show_stack(self):
        self._process.send_signal(signal.SIGUSR1)

    def kill(self):
        """With its compilers and ranks."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def reap(self, until):
        """Says how it ended. A process that is stuck in the driver may not."""
        os.close(self.pipe)
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return how_it_ended(self._process.wait(max(0, until - time.monotonic())))
        return "stopped answering"


class Pool:
    def __init__(self, report, folder, rehearsal):
        self._report, self._rehearsal, self._workers = report, rehearsal, []
        self._folders = (folder / str(number) for number in itertools.count())

    def run(self, checks, until, width, gib=math.inf):
        """In order, as far as ``width`` workers and so much of the GPU allow. Returns those that are left."""
        waiting = list(checks)
        while (now := time.monotonic()) < until and (waiting or self._busy):
            while waiting and len(self._workers) < width:
                self._workers.append(Worker(next(self._folders), self._rehearsal))
            for worker in self._workers:
                taken = sum(it.check.gib for it in self._busy)
                fitting = (it for it in waiting if not taken or taken + it.gib <= gib)
                if not worker.check and len(self._busy) < width and (check := next(fitting, None)):
                    waiting.remove(check)
                    self._report.begin(check.name)
                    worker.give(check, {"gib": check.gib, "machine": self._report.machine})
            ready = select.select([it.pipe for it in self._busy], [], [], min(1, until - now))[0]
            for worker in self._busy:
                if worker.pipe in ready:
                    self._listen(worker)
                elif time.monotonic() - worker.began > HANG_SECONDS:
                    self._stop([worker], "hung")
        unfinished = [worker.check for worker in self._busy] + waiting
        self._stop(self._busy, "cut short")
        return [check for check in checks if check in unfinished]

    @property
    def _busy(self):
        return [worker for worker in self._workers if worker.check]

    def _listen(self, worker):
        if (messages := worker.messages()) is None:
            self._stop([worker], "crashed")
        for message in messages or ():
            self._report.add(worker.check.name, message.get("facts", {}))
            if "status" in message:
                self._report.end(
                    worker.check.name, message["status"], time.monotonic() - worker.began, message["detail"]
                )
                worker.check = None
                if message["spent"]:
                    self._stop([worker], "")

    def _stop(self, workers, status):
        """Their checks get this status, and the end of what they printed. That shows where they were."""
        if status != "crashed" and (busy := [worker for worker in workers if worker.check]):
            for worker in busy:
                worker.show_stack()
            time.sleep(0.3)
        for worker in workers:
            worker.kill()
            self._workers.remove(worker)
        now = time.monotonic()
        for worker in workers:
            end = worker.reap(now + 5)
            if worker.check:
                reason = (
                    f"Its process {end}."
                    if status == "crashed"
                    else f"It was stopped after {now - worker.began:.0f} s."
                )
                self._report.end(worker.check.name, status, now - worker.began, f"{reason}\n{worker.output()}")

    def close(self):
        self._stop(list(self._workers), "cut short")
