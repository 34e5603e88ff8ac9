"""Time and memory for a unit of work, at the usual size and at ten times that. Run nothing else meanwhile."""

import json
import random
import resource
import subprocess
import sys
import time

import numpy as np

from abreast import LLM, SamplingParams
from abreast.options.names import DEFAULT_MODEL

ROUNDS = 5
ONE_LAYER = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 1, "hidden_size": 144, "head_dim": 16}}
CASES = {  # the engine's options, and for each size the prompts, their length and their reply's
    "queued prompts, on a model small enough to show the scheduler": (ONE_LAYER, (1000, 16, 4), (10_000, 16, 4)),
    "streams": ({}, (26, 4, 16), (256, 4, 16)),
    "context": ({}, (1, 803, 16), (1, 8176, 16)),
}


def measure(options, count, length, reply):
    llm = LLM(DEFAULT_MODEL, device="cpu", speculative_config=False, **options)
    params = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True)
    prompts = [random.choices(range(100, 30_000), k=length) for _ in range(count)]
    llm.generate([[1, 2]], params)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    seconds, grown = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    program, tokens = llm._engine.model.program, length + reply - 1
    body = sum(len(it.rows) * it.columns for op in program.body[1:] for it in op.weights)
    attention = 2 * len(program.caches) * program.head[0].x.width * tokens / 2
    work = count * (tokens * (body + attention) + reply * program.logits.width * program.head[0].x.width)
    return work, work + count * tokens * attention, seconds, grown / 1024


def main():
    if sys.argv[1:]:
        return print(json.dumps(measure(*json.loads(sys.argv[1]))))
    print("| | products | with attention's twice | seconds | MiB added |\n|---|---|---|---|---|")
    for name, (options, *sizes) in CASES.items():
        commands = [[sys.executable, __file__, json.dumps([options, *size])] for size in sizes]
        rounds = [
            [json.loads(subprocess.check_output(it, stderr=subprocess.DEVNULL)) for it in commands]
            for _ in range(ROUNDS)
        ]
        pairs = np.median(rounds, 0).T
        cells = [f"{b / a:.1f} times" for a, b in pairs[:2]]
        cells += [f"{a:.2f} to {b:.2f}: {b / max(a, 1e-9):.1f} times" for a, b in pairs[2:]]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
