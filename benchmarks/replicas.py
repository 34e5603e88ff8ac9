"""What two replicas of one thread reach, as a share of twice one such engine. Each has the same work to do.

    python benchmarks/replicas.py

Two independent processes show what the machine allows, since its cores share the memory's bandwidth. It needs Linux.
Run nothing else meanwhile.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time

from abreast import LLM, SamplingParams
from abreast.options.names import DEFAULT_MODEL
from abreast.system import host

PROMPT, REPLY = 64, 64
STREAMS = (16, 1)
"""For each core."""


def start(model, **options):
    return LLM(model, device="cpu", speculative_config=False, max_model_len=1024, **options)


def work(llm, streams):
    prompts = [{"prompt_token_ids": random.choices(range(100, 30_000), k=PROMPT)} for _ in range(streams)]
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=REPLY, ignore_eos=True), use_tqdm=False)


def independent(model, core, pipe):
    os.sched_setaffinity(0, core)
    with start(model, num_threads=1) as llm:
        while streams := pipe.recv():
            pipe.send(work(llm, streams))


def in_processes(pipes, streams):
    for pipe in pipes:
        pipe.send(streams)
    for pipe in pipes:
        pipe.recv()


def speed(run, cores, streams):
    began = time.perf_counter()
    run(streams)
    return cores * streams * REPLY / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    context, pipes, cores = multiprocessing.get_context("spawn"), [], host.cores()[:2]
    os.sched_setaffinity(0, [cpu for core in cores for cpu in core])
    for core in cores:
        ours, theirs = context.Pipe()
        context.Process(target=independent, args=(args.model, core, theirs), daemon=True).start()
        pipes.append(ours)
    with start(args.model, num_threads=1, data_parallel_size=2) as pair, start(args.model, num_threads=2) as threads:
        setups = {
            "1 engine of 1 thread": (lambda streams: in_processes(pipes[:1], streams), 1),
            "2 replicas of 1 thread": (lambda streams: work(pair, 2 * streams), 2),
            "2 independent processes of 1 thread": (lambda streams: in_processes(pipes, streams), 2),
            "1 engine of 2 threads": (lambda streams: work(threads, 2 * streams), 2),
        }
        for run, _ in setups.values():
            run(2)
        rounds = [[[speed(*setup, it) for setup in setups.values()] for it in STREAMS] for _ in range(args.rounds)]

    titles = " | ".join(f"{streams} a core" for streams in STREAMS)
    print(f"| generated tokens/s (share of twice the first row; its range), with prompts | {titles} |\n{'|---' * 3}|")
    for row, name in enumerate(setups):
        cells = []
        for own in zip(*rounds, strict=True):
            shares = [each[row] / (2 * each[0]) for each in own]
            share = f" ({statistics.median(shares):.0%}; {min(shares):.0%} to {max(shares):.0%})" if row else ""
            cells.append(f"{statistics.median(each[row] for each in own):.0f}{share}")
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
