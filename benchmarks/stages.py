"""Two pipeline stages against two tensor-parallel ranks, on two hosts whose link has a delay. It needs root.

    python benchmarks/stages.py [--delay-ms 1]

The hosts are network namespaces, with one rank of one thread each. Run nothing else meanwhile.
"""

import argparse
import json
import random
import socket
import statistics
import subprocess
import sys
import time

from slow_link import ADDRESSES, two_hosts

from abreast import LLM, SamplingParams
from abreast.options.names import DEFAULT_MODEL

PROMPT, STREAMS, ROUNDS, PINGS = 1024, 16, 3, 200
SETUPS = {
    "1 rank, no link": ({}, 32),
    "2 tensor-parallel ranks": ({"tensor_parallel_size": 2}, 8),
    "2 stages": ({"pipeline_parallel_size": 2}, 32),
}
"""With the tokens of a reply."""


def seconds(llm, prompts, reply):
    began = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True), use_tqdm=False)
    return time.perf_counter() - began


def measure(llm, reply):
    """Tokens a second. A prompt of one token makes every step of a call a decoding one."""
    ids = random.choices(range(100, 30_000), k=PROMPT)
    decoding = [n * reply / seconds(llm, [[token] for token in ids[:n]], reply) for n in (1, STREAMS)]
    return [*decoding, PROMPT / seconds(llm, [ids], 1)]


def on_a_host(model, options, reply):
    with LLM(model, device="cpu", num_threads=1, speculative_config=False, max_model_len=2048, **options) as llm:
        seconds(llm, [[100]], 2)
        rounds = [measure(llm, reply) for _ in range(ROUNDS)]
    print(json.dumps([statistics.median(cell) for cell in zip(*rounds, strict=True)]))


def ping(side):
    """Side 1 echoes, and side 0 prints the median round trip in milliseconds."""
    with socket.socket(type=socket.SOCK_DGRAM) as end:
        end.bind((ADDRESSES[side], 7000))
        print(flush=True)
        times = []
        for _ in range(PINGS):
            began = time.perf_counter()
            if side:
                end.sendto(*end.recvfrom(8))
            else:
                end.sendto(b"?", (ADDRESSES[1], 7000))
                end.recv(8)
            times.append(1000 * (time.perf_counter() - began))
    print(statistics.median(times))


def on_both(prefixes, calls):
    """What the first host prints."""
    commands = [
        [*prefix, sys.executable, __file__, "--call", json.dumps(it)]
        for prefix, it in zip(prefixes, calls, strict=False)
    ]
    if len(commands) == 1:
        return json.loads(subprocess.check_output(commands[0]))
    with subprocess.Popen(commands[1], stdout=subprocess.PIPE) as far:
        try:
            if calls[1][0] == "ping":
                far.stdout.readline()
            return json.loads(subprocess.check_output(commands[0]))
        finally:
            far.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--delay-ms", type=float, default=1.0, help="each way")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.call:
        return {"ping": ping, "measure": on_a_host}[args.call[0]](*args.call[1:])
    with LLM(args.model, device="cpu") as llm:  # the hosts cannot download it
        folder = str(llm._engine.model.checkpoint.path)
    with two_hosts(args.delay_ms / 1000) as prefixes:
        print(f"A round trip takes {on_both(prefixes, [['ping', 0], ['ping', 1]]):.2f} ms.\n")
        print(f"| tokens/s | decode, 1 stream | decode, {STREAMS} streams | prefill, {PROMPT} tokens |\n{'|---' * 4}|")
        for port, (name, (layout, reply)) in enumerate(SETUPS.items(), 29500):
            joined = [
                layout | {"nnodes": 2, "node_rank": n, "dist_init_addr": f"{ADDRESSES[0]}:{port}"} for n in (0, 1)
            ]
            speeds = on_both(prefixes, [["measure", folder, it, reply] for it in (joined if layout else [{}])])
            print(f"| {name} | {' | '.join(f'{it:.3g}' for it in speeds)} |", flush=True)


if __name__ == "__main__":
    main()
