"""Time and memory for a unit of work, at the usual size and at ten times that. Run nothing else meanwhile."""

import json
import random
import resource
import subprocess
import sys
import time

from abreast import LLM, SamplingParams
from abreast.core.names import DEFAULT_MODEL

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
    attention = 2 * program.cache.layers * program.head[0].x.width * tokens / 2
    work = count * (tokens * (body + attention) + reply * program.logits.width * program.head[0].x.width)
    return work, seconds, grown / 1024


def main():
    if sys.argv[1:]:
        return print(json.dumps(measure(*json.loads(sys.argv[1]))))
    print("| | multiplications | seconds | MiB added |\n|---|---|---|---|")
    for name, (options, *sizes) in CASES.items():
        commands = [[sys.executable, __file__, json.dumps([options, *size])] for size in sizes]
        small, large = (json.loads(subprocess.check_output(it, stderr=subprocess.DEVNULL)) for it in commands)
        cells = [f"{a:.1f} to {b:.1f}: {b / max(a, 1e-9):.1f} times" for a, b in zip(small[1:], large[1:], strict=True)]
        print(f"| {name} | {large[0] / small[0]:.1f} times | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
