"""Abreast against a natively built llama.cpp, in turn and over several rounds, and Abreast's own overheads.

    python benchmarks/against_llama_cpp.py path/to/llama-batched-bench model-f16.gguf

docs/benchmarks.md says how to make the two files. Run nothing else meanwhile.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from os import environ

from speeds import CELLS, PROMPT, REPLY, STREAMS, seconds, slowdown_beside_a_busy_process, speeds

from abreast import LLM
from abreast.backends.cpu.pool import Pool
from abreast.core import host
from abreast.core.names import DEFAULT_MODEL


def theirs(args, flash_attention):
    flags = f"-t {args.threads} -c 4096 -npp {PROMPT} -ntg {REPLY} -npl 1,1,{STREAMS} -fa {flash_attention}"
    command = [args.llama_batched_bench, "-m", args.gguf, *flags.split(), "--output-format", "jsonl"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    _, one, many = (json.loads(line) for line in lines if line.startswith("{"))  # the first warms it up
    return one["speed_pp"], one["speed_tg"], many["speed_tg"]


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
    parser.add_argument("llama_batched_bench")
    parser.add_argument("gguf")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=host.default_threads())
    args = parser.parse_args()

    def median(measure):
        return statistics.median(measure() for _ in range(args.rounds))

    llm = LLM(args.model, device="cpu", num_threads=args.threads)
    speeds(llm)
    rounds = [(speeds(llm), theirs(args, "on"), theirs(args, "off")) for _ in range(args.rounds)]
    print("| tokens/s | Abreast | llama.cpp | ratio |\n|---|---|---|---|")
    for index, cell in enumerate(CELLS):
        own, *peers = (statistics.median(each[side][index] for each in rounds) for side in range(3))
        print(f"| {cell} | {own:.0f} | {max(peers):.0f} | {own / max(peers):.2f} |")
    print(f"\nPython's share of a step, 1 stream: {median(lambda: python_share(llm, 1)):.1%}")
    print(f"Python's share of a step, 16 streams: {median(lambda: python_share(llm, STREAMS)):.1%}")
    print(f"Slowdown beside one busy process: {median(lambda: slowdown_beside_a_busy_process(llm)):.2f}")
    print(f"Cores in use when idle: {idle_cores(llm):.4f}")
    llm.close()
    with tempfile.TemporaryDirectory() as cache:
        print(f"First token of the first start: {first_token(args.model, cache):.1f} s")
        print(f"First token of later starts: {median(lambda: first_token(args.model, cache)):.2f} s")


if __name__ == "__main__":
    main()
