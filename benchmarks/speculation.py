"""What speculation gives on a reply that copies its prompt, and costs on one that does not."""

import argparse
import inspect
import itertools
import statistics
import time

import speeds

from abreast import LLM, SamplingParams
from abreast.options.names import DEFAULT_MODEL

CODE = "\n\n".join(map(inspect.getsource, (speeds.seconds, speeds.decode_speed, speeds.speeds)))
EDIT = f"Rename the argument llm to engine in this code, and change nothing else.\n\n```python\n{CODE}```"
TURN = 10
STORY = "Tell a story about a lighthouse keeper."
CASES = {
    "editing code, greedy": (EDIT, {"temperature": 0}),
    "editing code, temperature 0.3": (EDIT, {"temperature": 0.3}),
    "a story, greedy": (STORY, {"temperature": 0, "repetition_penalty": 1.2}),
    "a story, temperature 0.8": (STORY, {"temperature": 0.8}),
}


def speedup(engines, text, params):
    """From the first chunk on. The engines take turns within the reply, so that both meet the same machine."""
    streams = [llm.stream([{"role": "user", "content": text}], params) for llm in engines]
    texts, seconds = [[next(stream)] for stream in streams], [0.0, 0.0]
    for _ in range(0, params.max_tokens, TURN):
        for side, stream in enumerate(streams):
            time.sleep(0.01)  # the other's threads go to sleep
            began = time.perf_counter()
            texts[side] += itertools.islice(stream, TURN)
            seconds[side] += time.perf_counter() - began
    if "".join(texts[0]) != "".join(texts[1]):
        raise SystemExit("speculation changed the reply")
    return seconds[0] / seconds[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    engines = [LLM(args.model, device="cpu", speculative_config=on) for on in (False, True)]
    for name, (text, settings) in CASES.items():
        seeds = range(args.rounds)
        ratios = [speedup(engines, text, SamplingParams(max_tokens=160, seed=seed, **settings)) for seed in seeds]
        print(f"| {name} | {statistics.median(ratios):.2f} |")


if __name__ == "__main__":
    main()
