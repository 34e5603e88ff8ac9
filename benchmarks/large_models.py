"""Models of 7B to 32B weights on a small machine. Linux only. It writes 27 GB to 40 GB, and deletes them.

    python benchmarks/large_models.py llama-2-7b [--folder DIR] [--layers N]
    python benchmarks/large_models.py qwen-32b-awq
    python benchmarks/large_models.py gpt-oss-20b

Run nothing else meanwhile.
"""

import argparse
import math
import mmap
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import family_shapes
import psutil
import random_checkpoints

from abreast import LLM, SamplingParams
from abreast.core.sizes import GIB, MIB, format_size


def peak_of(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def disk_speed(path, readers, size=3 * GIB, block=8 * MIB):
    """Bytes a second, past the page cache, over the whole file."""
    file, blocks = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size // block
    starts = range(0, blocks, max(1, blocks * block // size))

    def read(reader):
        buffer = mmap.mmap(-1, block, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)  # with small pages, the same reads take several times as long
        return sum(os.preadv(file, [buffer], start * block) for start in starts[reader::readers])

    with ThreadPoolExecutor(readers) as threads:
        began, count = time.perf_counter(), sum(threads.map(read, range(readers)))
    os.close(file)
    return count / (time.perf_counter() - began)


def bytes_from_disk():
    return psutil.Process().io_counters().read_bytes


def decode(llm, streams, steps=2):
    """Tokens a second, and bytes from the disk a step. A prompt of one token makes every step a decoding step."""
    began, read = time.perf_counter(), bytes_from_disk()
    llm.generate([[100 + n] for n in range(streams)], SamplingParams(max_tokens=steps, ignore_eos=True), use_tqdm=False)
    return streams * steps / (time.perf_counter() - began), (bytes_from_disk() - read) / steps


def first_chat(folder, flags):
    began, pipes = time.perf_counter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", "abreast", "chat", folder, *flags], text=True, **pipes) as chat:
        print("w5 w6 w7 w8 w9 w10 w11 w12", file=chat.stdin, flush=True)
        reply, peak = chat.stdout.readline().strip(), peak_of(chat.pid)
    print(f"The first chat said {reply!r} after {time.perf_counter() - began:.0f} s. Peak: {format_size(peak)}.")


def llama(folder, cache):
    os.environ["ABREAST_DIRECT_IO"] = "1"  # or a large machine's page cache would hold the file
    flags = ["--max-memory", "2GiB", "--max-model-len", "1024", "--max-tokens", "3", "--device", "cpu"]
    first_chat(folder, flags)

    began = time.perf_counter()
    with LLM(folder, device="cpu", max_memory="2GiB", max_model_len=1024, speculative_config=False) as llm:
        print(f"A restart took {time.perf_counter() - began:.1f} s.")
        (packed,), rounds = cache.glob("weights/*/weights.bin"), []
        for _ in range(3):
            disk = max(disk_speed(packed, readers) for readers in (1, 3, 8))
            (one, read), (eight, _) = decode(llm, 1), decode(llm, 8)
            rounds.append((disk, read, one, one * read / disk, eight, eight / one))
    disk, read, one, share, eight, gain = map(statistics.median, zip(*rounds, strict=True))
    print(f"The disk gives {format_size(disk)}/s, and a step reads {format_size(read)} from it.")
    print(f"1 stream: {one:.3f} tokens/s, {share:.0%} of what the disk allows.")
    print(f"8 streams: {eight:.2f} tokens/s, {gain:.1f} times as many. Peak: {format_size(peak_of('self'))}.")


def qwen(folder, cache):
    began = time.perf_counter()
    with LLM(folder, device="cpu", tensor_parallel_size=4, max_model_len=1024) as llm:
        loaded, ids = time.perf_counter(), list(range(1000, 1064))
        (output,) = llm.generate([ids], SamplingParams(max_tokens=0, prompt_logprobs=5), use_tqdm=False)
        total = math.fsum(
            entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)
        )
        print(
            f"Loaded in {loaded - began:.0f} s. Scored 64 tokens ({total:.1f}) in {time.perf_counter() - loaded:.0f} s."
        )
        workers = sorted(psutil.Process().children(), key=lambda child: child.cmdline()[-1])
        for rank, (worker, site) in enumerate(zip(workers, llm._engine.executor.sites, strict=True)):
            planned = site.resident + sum(llm._engine.plan.on_device([rank]).values())
            print(f"Rank {rank}: peak {format_size(peak_of(worker.pid))}, planned {format_size(planned)}.")


def gpt_oss(folder, cache):
    os.environ["ABREAST_DIRECT_IO"] = "1"  # or a large machine's page cache would hold the file
    flags = ["--max-memory", "4GiB", "--max-tokens", "8", "--device", "cpu"]
    first_chat(folder, flags)
    began = time.perf_counter()
    with LLM(folder, device="cpu", max_memory="4GiB", speculative_config=False) as llm:
        print(f"A restart took {time.perf_counter() - began:.1f} s. The context is {llm._engine.plan.limits.context}.")
        began = time.perf_counter()
        llm.generate([list(range(1000, 1128))], SamplingParams(max_tokens=1), use_tqdm=False)
        print(f"Prefill: {128 / (time.perf_counter() - began):.1f} tokens/s.")
        for streams, steps in ((1, 16), (8, 4)):
            speed, read = decode(llm, streams, steps)
            print(f"{streams} at once: {speed:.2f} tokens/s, and a step reads {format_size(read)} from the disk.")
    print(f"Peak: {format_size(peak_of('self'))}.")


def main():
    cases = {
        "llama-2-7b": (random_checkpoints.LLAMA_2_7B, llama),
        "qwen-32b-awq": (random_checkpoints.QWEN_1_5_32B_AWQ, qwen),
        "gpt-oss-20b": (family_shapes.SHAPES["gpt-oss-20b"].config(cut=False), gpt_oss),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=cases)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--layers", type=int, help="fewer, if the disk is short")
    args = parser.parse_args()
    config, measure = cases[args.model]
    config = config | {"num_hidden_layers": args.layers or config["num_hidden_layers"]}
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        folder, cache = Path(scratch) / args.model, Path(scratch) / "cache"
        os.environ["ABREAST_CACHE_DIR"] = str(cache)
        size = random_checkpoints.write(folder, config)
        print(f"{config['num_hidden_layers']} layers, {size / 1e9:.1f} GB.", flush=True)
        measure(folder, cache)


if __name__ == "__main__":
    main()
