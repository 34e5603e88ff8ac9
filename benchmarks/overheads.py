"""What Abreast costs beyond its kernels: Python's share, a busy neighbour, idling and starting."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from os import environ

from speeds import REPLY, STREAMS, seconds, slowdown_beside_a_busy_process, speeds

from abreast import LLM
from abreast.backends.cpu.runtime.pool import Pool
from abreast.options.names import DEFAULT_MODEL
from abreast.system import host


def python_share(llm, streams):
    """Of the time that the reply adds, the part outside native calls."""
    native, run = [], Pool.run

    def timed(*arguments):
        began = time.perf_counter()
        run(*arguments)
        native.append(time.perf_counter() - began)

    Pool.run = timed
    try:
        short, short_native = seconds(llm, streams, 1), sum(native)
        long = seconds(llm, streams, REPLY + 1)
    finally:
        Pool.run = run
    return 1 - (sum(native) - 2 * short_native) / (long - short)


def idle_cores(llm):
    seconds(llm, 1, 1)
    time.sleep(0.1)
    used = time.process_time()
    time.sleep(2)
    return (time.process_time() - used) / 2


def first_token(model, cache):
    command = [sys.executable, "-m", "abreast", "generate", model, "--prompt", "Hello", "--max-tokens", "8"]
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=-1, stderr=subprocess.DEVNULL, env=environ | {"ABREAST_CACHE_DIR": cache}
    ) as child:
        child.stdout.read(1)
        elapsed = time.perf_counter() - began
        child.stdout.read()
    if child.returncode:
        raise SystemExit("abreast generate failed")
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=host.default_threads())
    args = parser.parse_args()

    def median(measure):
        return statistics.median(measure() for _ in range(args.rounds))

    llm = LLM(args.model, device="cpu", num_threads=args.threads, speculative_config=False)
    speeds(llm)
    print(f"Python's share of a step, 1 stream: {median(lambda: python_share(llm, 1)):.1%}")
    print(f"Python's share of a step, 16 streams: {median(lambda: python_share(llm, STREAMS)):.1%}")
    print(f"Slowdown beside one busy process: {median(lambda: slowdown_beside_a_busy_process(llm)):.2f}")
    print(f"Cores in use when idle: {idle_cores(llm):.4f}")
    llm.close()
    with tempfile.TemporaryDirectory() as cache:
        print(f"First token of the first start: {first_token(args.model, cache):.1f} s")
        print(f"First token of later starts: {median(lambda: first_token(args.model, cache)):.2f} s")


if __name__ == "__main__":
    main()
