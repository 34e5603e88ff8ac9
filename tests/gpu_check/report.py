"""The report. It is written again after each check, and names no user, host, address or folder."""

import contextlib
import getpass
import json
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gpu_check.catalogue import MACHINE
from gpu_check.suites import TESTS

FAILURES = "failed", "crashed", "hung"
UNFINISHED = "cut short", "not reached"


def public(value):
    """With every text in it stripped of what is private."""
    if isinstance(value, dict):
        return {key: public(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(public, value))
    if not isinstance(value, str):
        return value
    value = value.replace(f"{TESTS.parent}/", "")
    for folder in (sys.prefix, tempfile.gettempdir(), str(Path.home())):  # their names may hold spaces
        value = value.replace(f"{folder}/", "/folder/")
    value = re.sub(r"(?<![\w.\])])(/[^\s/:'\"]+)+/(?=[^\s/]|$)", ".../", value)
    value = re.sub(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?![\w.])", "<address>", value)
    value = re.sub(r"GPU-[0-9a-f-]{36}", "<uuid>", value)
    names = {socket.gethostname(): "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name, stand_in in names.items():
        value = re.sub(rf"(?<![\w/]){re.escape(name)}\b", stand_in, value) if name else value
    return value


class Report:
    def __init__(self, path, checks, rehearsal):
        self.began, self._path, self._rehearsal = time.monotonic(), path, rehearsal
        self.results = {check.name: {"status": "not reached"} for check in checks}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def machine(self):
        return self.results[MACHINE.name]

    def begin(self, name):
        """It stays so, unless the check ends."""
        self.results[name] = {"status": "cut short"}

    def add(self, name, facts):
        self.results[name] |= public(facts)

    def end(self, name, status, seconds, detail=""):
        self.add(name, {"status": status, "seconds": round(seconds, 1)} | ({"detail": detail} if detail else {}))
        self._write()
        reason = self.results[name].get("detail", "").partition("\n")[0][:200]
        print(f"{time.monotonic() - self.began:4.0f} s  {status:9}  {name}{reason and f'  ({reason})'}", flush=True)

    def _named(self, statuses):
        return [name for name, result in self.results.items() if result["status"] in statuses]

    @property
    def outcome(self):
        return "failed" if self._named(FAILURES) else "incomplete" if self._named(UNFINISHED) else "passed"

    @property
    def _figures(self):
        return {name: figure for result in self.results.values() for name, figure in result.get("figures", {}).items()}

    def _write(self):
        report = {
            "format": 1,
            "outcome": self.outcome,
            "rehearsal": self._rehearsal,
            "seconds": round(time.monotonic() - self.began),
            "versions": self.machine.get("versions"),
            "figures": self._figures,
            "failed": self._named(FAILURES),
            "unfinished": self._named(UNFINISHED),
            "checks": self.results,
        }
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text(json.dumps(report, indent=1))
        partial.replace(self._path)

    def summary(self):
        counts, lines = Counter(result["status"] for result in self.results.values()), [""]
        for name, figure in self._figures.items():
            lines.append(f"{name}: {figure['value']}" + (f" (target {figure['target']})" if "target" in figure else ""))
        for label, statuses in ("Failed", FAILURES), ("Cut short", UNFINISHED[:1]), ("Not reached", UNFINISHED[1:]):
            lines += [f"{label}: {'; '.join(names)}"] if (names := self._named(statuses)) else []
        if self._rehearsal:
            lines.append("This was a rehearsal on the CPU. It says nothing of a GPU, and its figures mean nothing.")
        counted = ", ".join(f"{count} {status}" for status, count in counts.items())
        return "\n".join([*lines, f"{self.outcome.capitalize()}: {counted}. The report is {self._path}."])
