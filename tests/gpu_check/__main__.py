"""Checks Abreast on this machine's GPU, and writes one report in JSON. It needs no network and no model.

It exits with 0 if all passed, 1 if a check failed, and 2 if none failed but the time ran out.
"""

import argparse
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

from abreast.core.sizes import GIB
from abreast.system import host

from gpu_check import catalogue
from gpu_check.pool import Pool
from gpu_check.report import Report

_MOST_WORKERS = 16
_GPU_PER_WORKER, _HOST_PER_WORKER = 4, 3
"""GiB, of which a worker's context takes up to 1 of the GPU."""


def parse():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=460, help="then it stops, within 20 more")
    parser.add_argument("--only", type=re.compile, help="runs the checks whose names hold this pattern")
    parser.add_argument("--workers", type=int, help="by default, as many as cores and memory allow")
    parser.add_argument("--list", action="store_true", help="prints the names of the checks")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="tests this script with no GPU, under Triton's interpreter: one check of each kind, at tiny sizes",
    )
    return parser.parse_args()


def run(pool, report, checks, args):
    """Timings need the GPU to themselves. They come halfway, when their kernels are compiled, whatever is left."""
    end = report.began + args.seconds
    workers = args.workers or max(
        1, min(_MOST_WORKERS, len(host.cores()), host.memory().free // GIB // _HOST_PER_WORKER)
    )
    pool.run([catalogue.MACHINE], end, workers)
    if not (free := report.machine.get("free_gib")):  # there is no GPU to check
        return
    workers = args.workers or max(1, min(workers, int(free // _GPU_PER_WORKER)))
    shared, alone = ([it for it in checks if it.alone == alone] for alone in (False, True))
    left = pool.run(shared, end - args.seconds / 2 if alone else end, workers, free - workers)
    for index, check in enumerate(alone):
        if not args.rehearse:
            pool.close()  # other processes hold memory, and one that has run the profiler launches more slowly
        now = time.monotonic()
        pool.run([check], now + (end - now) * (2 / 3 if alone[index + 1 :] else 1), 1, free)
    pool.run(left, end, workers, free - workers)


def main():
    args = parse()
    checks = catalogue.checks()
    if args.only:
        checks = [it for it in checks if args.only.search(it.name)]
    elif args.rehearse:
        checks = [it for it in checks if it.name in catalogue.REHEARSED]
    if args.list or not checks:
        print("\n".join(it.name for it in checks) or "No check has such a name. See --list.")
        return 0 if checks else 1
    report = Report(args.report, [catalogue.MACHINE, *checks], args.rehearse)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        pool = Pool(report, Path(folder), args.rehearse)
        try:
            run(pool, report, checks, args)
        except KeyboardInterrupt:
            pass
        finally:
            pool.close()
    print(report.summary())
    return {"passed": 0, "failed": 1, "incomplete": 2}[report.outcome]


if __name__ == "__main__":
    sys.exit(main())
