"""Abreast against a natively built llama.cpp, in turn and over several rounds, and Abreast's own overheads.

    python benchmarks/against_llama_cpp.py path/to/llama-batched-bench model-f16.gguf

docs/benchmarks.md says how to make the two files. Run nothing else meanwhile.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from os import environ

from abreast import LLM, SamplingParams
from abreast.backends.cpu.pool import Pool
from abreast.core import host
from abreast.core.names import DEFAULT_MODEL

PROMPT, REPLY, STREAMS = 128, 64, 16
CELLS = ("prefill, 128 tokens", "decode, 1 stream", "decode, 16 streams")


def seconds(llm, streams, reply):
    prompts = [{"prompt_token_ids": random.choices(range(100, 30_000), k=PROMPT)} for _ in range(streams)]
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - began


def decode_speed(llm, streams):
    """What the reply adds to a call. Tokenized prompts go in, and sampling and text are part of the time."""
    return streams * REPLY / (seconds(llm, streams, REPLY + 1) - seconds(llm, streams, 1))


def ours(llm):
    return PROMPT / seconds(llm, 1, 1), decode_speed(llm, 1), decode_speed(llm, STREAMS)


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


def slowdown_beside_a_busy_process(llm):
    alone = seconds(llm, 1, REPLY)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return seconds(llm, 1, REPLY) / alone
        finally:
            busy.kill()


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
    ours(llm)
    rounds = [(ours(llm), theirs(args, "on"), theirs(args, "off")) for _ in range(args.rounds)]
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
