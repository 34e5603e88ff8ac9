"""What a long context costs with each kv_cache_dtype: speed in Qwen3-0.6B's shape at int8, and KL on a real model.

    python benchmarks/long_context.py speed [--layers 28] [--dtypes auto int8]
    python benchmarks/long_context.py quality wiki.test.raw [--model NAME] [--window 2048]

With fewer than 28 layers the vocabulary is cut as much, so that each part keeps its share of a step. Run nothing else
meanwhile.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import family_shapes
import numpy as np
import random_checkpoints
from quantization import log_softmax

from abreast import LLM, SamplingParams
from abreast.options.names import DEFAULT_MODEL

DTYPES = ("auto", "int8", "float32")
SHORT, LONG, REPLY, SCORED = 512, 8192, 48, 256


def speeds(llm, length):
    """Tokens a second: of a new prompt, and of the median step after it."""
    executor, ends = llm._engine.executor, []
    executor.run = lambda step: (type(executor).run(executor, step), ends.append(time.perf_counter()))[0]
    prompt, began = random.choices(range(100, 5000), k=length), time.perf_counter()
    llm.generate([prompt], SamplingParams(temperature=0, max_tokens=REPLY + 1, ignore_eos=True), use_tqdm=False)
    del executor.run
    return length / (ends[-REPLY - 1] - began), 1 / statistics.median(np.diff(ends[-REPLY - 1 :]))


def speed(args):
    options = {"quantization": "int8", "max_model_len": LONG + 2 * REPLY, "num_threads": args.threads}
    options |= {"device": "cpu", "speculative_config": False, "enable_prefix_caching": False}
    print(f"{args.layers} layers; tokens/s, the median of {args.rounds} rounds.\n")
    print(f"| KV cache | prefill, {SHORT} | {LONG} | kept | decode, {SHORT} | {LONG} | kept |\n{'|---' * 7}|")
    with tempfile.TemporaryDirectory() as scratch:
        folder, os.environ["ABREAST_CACHE_DIR"] = Path(scratch) / "model", str(Path(scratch) / "cache")
        random_checkpoints.write(folder, family_shapes.Shape(family_shapes.QWEN3_0_6B, args.layers).config())
        for dtype in args.dtypes:
            with LLM(folder, kv_cache_dtype=dtype, **options) as llm:
                speeds(llm, SHORT)
                rounds = [[speeds(llm, length) for length in (SHORT, LONG)] for _ in range(args.rounds)]
            cells = (f"{short:.0f} | {long:.0f} | {long / short:.0%}" for short, long in np.median(rounds, 0).T)
            print(f"| {dtype} | {' | '.join(cells)} |", flush=True)


def last_logprobs(llm, ids):
    """Of the window's last tokens. They come from the backend, to spare their sorting."""
    backend, rows = llm._engine.executor, []

    def pick(*arguments):
        rows[:] = [np.concatenate([*rows, backend.read(backend.program.logits)])[-SCORED:]]
        type(backend).pick(backend, *arguments)

    backend.pick = pick
    llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    del backend.pick
    return log_softmax(rows[0])


def quality(args):
    """Against a float32 cache, with the same weights and arithmetic otherwise."""
    options = {"device": "cpu", "enable_prefix_caching": False, "num_threads": args.threads}
    options |= {"max_model_len": args.window}
    engines = [LLM(args.model, kv_cache_dtype=dtype, **options) for dtype in ("float32", "auto", "int8")]
    ids, divergences = engines[0].get_tokenizer().encode(args.text.read_text("utf-8")), []
    for start in np.linspace(0, len(ids) - args.window, args.windows, dtype=int):
        exact, *others = (last_logprobs(llm, ids[start : start + args.window]) for llm in engines)
        divergences.append([(np.exp(exact) * (exact - other)).sum(1).mean() for other in others])
    print(f"The last {SCORED} tokens of {args.windows} windows of {args.window}.\n\n| KV cache | mean KL |\n|---|---|")
    for dtype, mean in zip(("auto", "int8"), np.mean(divergences, 0), strict=True):
        print(f"| {dtype} | {mean:.2g} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int)
    commands = parser.add_subparsers(required=True)
    (timing := commands.add_parser("speed")).set_defaults(run=speed)
    timing.add_argument("--layers", type=int, default=14)
    timing.add_argument("--rounds", type=int, default=1)
    timing.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    (scoring := commands.add_parser("quality")).set_defaults(run=quality)
    scoring.add_argument("text", type=Path)
    scoring.add_argument("--model", default=DEFAULT_MODEL)
    scoring.add_argument("--window", type=int, default=1024)
    scoring.add_argument("--windows", type=int, default=6, help="spread evenly over the text")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
