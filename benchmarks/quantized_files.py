"""Quantized files in Qwen3-1.7B's shape, with random weights. It writes about 12 GB. Run nothing else meanwhile.

    python benchmarks/quantized_files.py [Q4_K_M] [Q8_0] [awq] [--scratch DIR] [--rounds N] [--keep | --prepare]

Abreast and a native llama.cpp run the same GGUF file, and its first start is timed, with the kernels compiled. AWQ,
with its head quantized, is held against int4 made at load. families.py says how speeds are taken.
"""

import functools
import os
import shutil
import statistics
import time

import families
import random_checkpoints
from comparison import peers
from families_llama_cpp import CELLS
from family_shapes import QWEN3_1_7B

NAMES = "Q4_K_M", "Q8_0", "awq"
AWQ = {"quantization_config": random_checkpoints.QWEN_1_5_32B_AWQ["quantization_config"]}


def written(folder, config):
    if not (folder / "chat_template.jinja").exists():  # the last file
        shutil.rmtree(folder, ignore_errors=True)
        random_checkpoints.write(folder, config)
    return folder


def gguf_file(python, tree, place, name):
    """In the layout in which such files are published."""
    file, wide, log = place / f"{name}.gguf", place / "f16.gguf", place / "convert.log"
    if not file.exists():
        peers.run(python, families.PEER, "convert", tree, written(place / "model", QWEN3_1_7B), wide, "plain", log=log)
        peers.run(python, families.PEER, "quantize", wide, part := place / "part.gguf", name, "floats", log=log)
        wide.unlink()
        part.rename(file)
    return file


def first_start(load, cache):
    load().close()  # compiles
    shutil.rmtree(cache / "weights")
    began = time.perf_counter()
    load().close()
    return time.perf_counter() - began


def against_int4(place, args):
    with families.load(place / "awq", args.threads) as awq, families.load(place / "model", args.threads) as int4:
        results = {}
        for cell in reversed(args.cells):
            rounds = [[families.our_speed(it, CELLS[cell]) for it in (awq, int4)] for _ in range(1 + args.rounds)]
            results[cell] = [statistics.median(it) for it in zip(*((a, b, a / b) for a, b in rounds[1:]), strict=True)]
    return results


def main():
    args, python, tree = families.start(__doc__, NAMES)
    place, rows = args.scratch / "files", []
    place.mkdir(exist_ok=True)
    os.environ["ABREAST_CACHE_DIR"] = str(cache := place / "cache")
    try:
        for name in args.names:
            if name == "awq":
                for folder in (written(place / "awq", QWEN3_1_7B | AWQ), written(place / "model", QWEN3_1_7B)):
                    families.load(folder, args.threads).close()
                if not args.prepare:
                    rows.append(families.row(["AWQ / int4 at load", ""], against_int4(place, args), args))
                continue
            file = gguf_file(python, tree, place, name)
            if not args.prepare:
                load = functools.partial(families.load, file, args.threads, None)
                start = f"{first_start(load, cache):.1f} s for {file.stat().st_size / 1e9:.2f} GB"
                rows.append(
                    families.row([f"{name} / llama.cpp", start], families.measure(python, load, file, args), args)
                )
    finally:
        if not (args.keep or args.prepare):
            families.delete(place, cache)
            shutil.rmtree(place / "awq", ignore_errors=True)
    families.print_table(["file", "first start"], rows, args)


if __name__ == "__main__":
    main()
