"""How long a short request waits behind a heavy one, and what penalties cost as sequences grow, on small models."""

import argparse
import contextlib
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from random_checkpoints import write

from abreast import LLM, SamplingParams

SMALL = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 32_000,
    "max_position_embeddings": 32_768,
    "torch_dtype": "bfloat16",
}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "presence_penalty": 0.5}


def prompt(length):
    return random.choices(range(100, 32_000), k=length)


def timed(call, *arguments, **keywords):
    began = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - began


@contextlib.contextmanager
def served(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def complete(prompts):
        body, headers = json.dumps({"prompt": prompts, "max_tokens": 1}).encode(), {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body, headers)).read()

    command = [sys.executable, "-m", "abreast", "serve", folder, "--device=cpu", "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    complete(prompt(600))
                    break
                time.sleep(0.1)
            yield complete
        finally:
            server.terminate()


def turns(folder, rounds):
    def heavy():
        return timed(complete, [prompt(4000) for _ in range(10)])

    figures = []
    with served(folder) as complete, ThreadPoolExecutor(1) as thread:
        for _ in range(rounds):
            alone, shared = heavy(), thread.submit(heavy)
            time.sleep(alone / 10)
            short = timed(complete, prompt(8))
            figures.append((alone, short, short / shared.result(), shared.result() / alone))
    alone, short, wait, slowdown = map(statistics.median, zip(*figures, strict=True))
    print(
        f"Ten prompts of 4,000 tokens take {alone:.2f} s alone, and {slowdown:.3f} times that beside a short request."
    )
    print(f"The short one takes {short:.3f} s, {wait:.1%} of the heavy one's time.")


def lengths(folder, rounds):
    def seconds(length, reply, penalties):
        params, ids = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True, **penalties), prompt(length)
        return timed(llm.generate, [ids], params, use_tqdm=False)

    with LLM(folder, device="cpu", speculative_config=False) as llm:
        seconds(600, 10, PENALTIES)
        print("| prompt | reply | plain, s | with penalties, s | times |\n|---|---|---|---|---|")
        for size in ((3000, 200), (30_000, 200), (8, 500), (8, 5000)):
            pairs = [[seconds(*size, penalties) for penalties in ({}, PENALTIES)] for _ in range(rounds)]
            plain, penalized = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {size[0]:,} | {size[1]:,} | {plain:.3f} | {penalized:.3f} | {penalized / plain:.2f} |")


def planning(folder, rounds):
    cases = {
        "plain": {},
        "penalties": PENALTIES,
        "1,000 `allowed_token_ids`": {"allowed_token_ids": prompt(1000)},
        "300 in `logit_bias`": {"logit_bias": dict.fromkeys(prompt(300), 1.0)},
        "200 `bad_words`": {"bad_words": [f"w{one} w{one + 1}" for one in prompt(200)]},
    }
    with LLM(folder, device="cpu", speculative_config=False) as llm:
        scheduler, steps = llm._engine.scheduler, []
        plan = scheduler.plan

        def timed_plan():
            began, planned = time.thread_time(), plan()
            steps.append((len(planned.spans), time.thread_time() - began))
            return planned

        scheduler.plan = timed_plan
        print("| | tokens each | sequences in a step | planning, ms |\n|---|---|---|---|")
        for name, options in cases.items():
            for length in (205, 2048):
                steps.clear()
                params = SamplingParams(n=128, temperature=0, max_tokens=8 + rounds, ignore_eos=True, **options)
                llm.generate([prompt(length), prompt(length)], params, use_tqdm=False)
                most = max(steps)[0]
                seconds = statistics.median(seconds for sequences, seconds in steps if sequences == most)
                print(f"| {name} | {length:,} | {most} | {1000 * seconds:.1f} |")


PARTS = {  # with the changes to the model, and the rounds
    "turns": (turns, {"intermediate_size": 4096, "num_hidden_layers": 2}, 7),
    "lengths": (lengths, {}, 3),
    "planning": (planning, {"vocab_size": 151_936}, 7),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--rounds", type=int)
    args = parser.parse_args()
    measure, changes, rounds = PARTS[args.part]
    with tempfile.TemporaryDirectory() as parent:
        write(folder := Path(parent) / "model", SMALL | changes)
        measure(folder, args.rounds or rounds)


if __name__ == "__main__":
    main()
