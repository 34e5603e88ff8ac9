"""A worker with a fault. It does not import the other support modules, which load torch."""

import json
import os
import sys
import time

from abreast.backends.cpu.executor import CpuExecutor
from abreast.distributed.transport import Transport
from abreast.runner.ranks import preflight, worker
from abreast.runner.ranks.rank import Rank


def before(owner, name, action, call=1):
    original, calls = getattr(owner, name), []

    def replacement(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            action()
        return original(*arguments, **options)

    setattr(owner, name, replacement)


def throw(error):
    raise error


def hang():
    """The file named by HUNG tells the test that it has come this far."""
    open(os.environ.get("HUNG", os.devnull), "w").close()
    time.sleep(600)


def never_enters_the_collective():
    before(Transport, "gather", hang)


def never_connects():
    before(Rank, "_connect", hang)


def sends_wrong_bytes():
    gather = Transport.gather
    Transport.gather = lambda self, piece, sizes: gather(self, piece ^ 1, sizes)


def has_other_code():
    worker.package_digest = lambda: "0123"


def has_another_numpy():
    facts = preflight.host_facts
    preflight.host_facts = lambda config: facts(config) | {"numpy": "0.1"}


def has_another_cpu():
    os.environ.update(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")


def exits_at_once():
    sys.exit("undefined symbol: _Z3foo")


def runs_out_of_memory_loading():
    before(Rank, "_load", lambda: throw(MemoryError("no room for 7 bytes")))


def hangs_loading():
    before(Rank, "_load", hang)


def raises_in_a_step():
    before(CpuExecutor, "run", lambda: throw(KeyError("layer", 7)), call=3)


def hangs_in_a_step():
    before(CpuExecutor, "run", hang, call=3)


def computes_for_long():
    def compute():
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline:
            pass

    before(CpuExecutor, "run", compute)


def crashes_in_a_step():
    before(CpuExecutor, "run", lambda: os._exit(7), call=3)


def main():
    rank, fault, once = json.loads(os.environ["FAULT"])
    if sys.argv[-1] == f"rank={rank}" and not (once and os.path.exists(once)):
        if once:
            open(once, "w").close()
        globals()[fault]()
    worker._HEARTBEATS *= 4  # as often as usual by the clock of support.ranks.hurry_once_hung
    worker.main()
