"""What HTTP costs with 16 clients on the same cores, and what beam search costs beside as many streams.

    python benchmarks/serving.py [--rounds 5]

Run nothing else meanwhile.
"""

import argparse
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speeds import PROMPT, REPLY, STREAMS

from abreast import LLM, BeamSearchParams, SamplingParams
from abreast.bench.workloads import WORDS
from abreast.options.names import DEFAULT_MODEL

COMMAND = [sys.executable, "-m", "abreast"]
WIDTH = 4


def texts(count):
    return [" ".join(random.choices(WORDS, k=PROMPT)) for _ in range(count)]


def seconds(call, *arguments):
    began = time.perf_counter()
    call(*arguments, use_tqdm=False)
    return time.perf_counter() - began


def over_http(port, seed):
    flags = f"--port {port} --seed {seed} --num-prompts {STREAMS} --input-len {PROMPT} --output-len {REPLY}"
    with tempfile.TemporaryDirectory() as folder:
        command = [*COMMAND, "bench", "serve", *flags.split(), "--output-json", f"{folder}/figures.json"]
        subprocess.run(command, check=True, capture_output=True)
        return json.loads(Path(folder, "figures.json").read_text())["output_throughput"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    greedy = {"temperature": 0, "max_tokens": REPLY, "ignore_eos": True}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    rounds = []
    with (
        LLM(args.model, speculative_config=False) as llm,
        subprocess.Popen(
            [*COMMAND, "serve", args.model, "--port", str(port), "--speculative-config", "false"], **quiet
        ) as server,
    ):
        try:
            for seed in range(1 + args.rounds):
                served = over_http(port, seed)
                offline = STREAMS * REPLY / seconds(llm.generate, texts(STREAMS), SamplingParams(**greedy))
                beams = seconds(llm.beam_search, texts(1), BeamSearchParams(WIDTH, REPLY, ignore_eos=True))
                streams = seconds(llm.generate, texts(1), SamplingParams(n=WIDTH, **greedy))
                rounds.append((served, offline, served / offline, beams, streams, beams / streams))
        finally:
            server.terminate()
    served, offline, share, beams, streams, cost = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"{STREAMS} clients: {served:.0f} output tokens/s over HTTP, {offline:.0f} offline: {share:.0%}.")
    print(f"Width {WIDTH}: {beams:.2f} s, and {streams:.2f} s for {WIDTH} streams of one prompt: {cost:.2f} times.")


if __name__ == "__main__":
    main()
