"""The first token of a long prompt after a restart, with the prefix cache on disk and with an empty one.

The model has Qwen3-0.6B's shape and random weights, in int8. Each start is a process of its own.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from family_shapes import QWEN3_0_6B

from abreast import LLM, SamplingParams
from abreast.system import disk_cache


def first_token(options, tokens):
    """Its seconds, the tokens that were not computed, and its logprobs."""
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=20, detokenize=False)
    with LLM(**options, device="cpu", max_model_len=tokens + 16, prefix_cache_disk_bytes="8GiB") as llm:
        prompt = random.Random(0).choices(range(100, 30_000), k=tokens)
        llm.generate([[0]], params, use_tqdm=False)
        began = time.perf_counter()
        (output,) = llm.generate([prompt], params, use_tqdm=False)
        return time.perf_counter() - began, output.num_cached_tokens, output.outputs[0].logprobs


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(first_token, *arguments).result()


def drop_from_page_cache(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(args, options, root):
    computed, _, expected = in_new_process(options, args.tokens)
    files = list((root / disk_cache.PREFIXES).glob("*/*.[0-9]"))
    print(f"{args.tokens} tokens, {sum(it.stat().st_size for it in files) / 2**20:.0f} MiB on disk\n")
    print(f"| first token | seconds | times as soon |\n|---|---|---|\n| computed | {computed:.2f} | 1 |")
    for name in ("the page cache", "the disk")[: 1 + hasattr(os, "posix_fadvise")]:
        times = []
        for _ in range(args.rounds):
            drop_from_page_cache(files if name == "the disk" else ())
            seconds, cached, logprobs = in_new_process(options, args.tokens)
            if logprobs != expected or cached < args.tokens - 16:
                raise SystemExit(
                    f"{cached} tokens were read, and the bits {'agree' if logprobs == expected else 'differ'}"
                )
            times.append(seconds)
        middle = statistics.median(times)
        print(f"| read from {name} | {middle:.2f} ({min(times):.2f} to {max(times):.2f}) | {computed / middle:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model, in place of that shape")
    parser.add_argument("--options", type=json.loads, default={}, help="further engine options, as JSON")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    usual = disk_cache.root()
    (usual / "kernels").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=usual) as folder:  # on the disk that a user's cache would be on
        root = Path(folder)
        (root / "kernels").symlink_to(usual / "kernels")
        (model := root / "model").mkdir()
        (model / "config.json").write_text(json.dumps(QWEN3_0_6B))
        made_up = {"model": str(model), "load_format": "dummy", "skip_tokenizer_init": True, "quantization": "int8"}
        os.environ["ABREAST_CACHE_DIR"] = folder
        measure(args, ({"model": args.model} if args.model else made_up) | args.options, root)


if __name__ == "__main__":
    main()
