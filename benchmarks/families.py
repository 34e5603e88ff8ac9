"""Abreast at int4 against a native llama.cpp at Q4_0, on the same random weights in the shapes of published models.

    python benchmarks/families.py [NAME ...] [--scratch DIR] [--rounds N] [--whole] [--keep | --prepare]

It makes one checkpoint at a time, with up to 18 GB of files, and deletes it. Run nothing else meanwhile. Layers and
the vocabulary are cut alike (family_shapes.py). gpt-oss's experts stay in MXFP4 in both engines. Tokens are random, so
they spread evenly over the experts. Abreast's times include scheduling and sampling, and llama.cpp's do not.
"""

import argparse
import functools
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import random_checkpoints
from comparison import peers
from families_llama_cpp import CELLS, DEPTH, PROMPT, STEPS
from family_shapes import SHAPES
from speeds import seconds_of_steps

from abreast import LLM, SamplingParams
from abreast.backends.cpu.compiler.target import Target
from abreast.system import host

PEER = Path(__file__).with_name("families_llama_cpp.py")


def prepare(python, tree, place, config):
    """The checkpoint and its GGUF file. What an earlier run has kept is used again."""
    folder, small, wide, log = (place / name for name in ("model", "q4_0.gguf", "f16.gguf", "convert.log"))
    if not small.exists():
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir(parents=True)
        random_checkpoints.write(folder, config)
        peers.run(python, PEER, "convert", tree, folder, wide, "fused", log=log)
        experts = config.get("quantization_config", {}).get("quant_method", "floats")
        peers.run(python, PEER, "quantize", wide, part := place / "part.gguf", "Q4_0", experts, log=log)
        wide.unlink()
        part.rename(small)
    return folder, small


def delete(place, cache):
    """All but the logs."""
    for folder in (place / "model", cache / "weights"):
        shutil.rmtree(folder, ignore_errors=True)
    for file in place.glob("*.gguf"):
        file.unlink()


def load(model, threads, quantization="int4"):
    most = max(CELLS.values())
    options = {"max_model_len": 2 * PROMPT, "max_num_seqs": most, "kv_cache_memory_bytes": 1 << 30}
    options |= {"speculative_config": False, "skip_tokenizer_init": True}
    return LLM(model, device="cpu", backend="cpu", quantization=quantization, num_threads=threads, **options)


def our_speed(llm, streams):
    """Decoding is timed step by step, once all streams have begun. They share all of a prompt but its last token."""

    def tokens(count):
        return random.choices(range(llm._engine.model.sampleable), k=count)

    if not streams:
        began = time.perf_counter()
        llm.generate([tokens(PROMPT)], SamplingParams(max_tokens=1), use_tqdm=False)
        return PROMPT / (time.perf_counter() - began)
    # Drawn, since greedy streams of a random model soon repeat one token, and so use the same few experts.
    shared, params = tokens(DEPTH), SamplingParams(temperature=4, max_tokens=STEPS + 4, ignore_eos=True)
    return streams * STEPS / seconds_of_steps(llm, [shared + tokens(1) for _ in range(streams)], params, STEPS)


def measure(python, load_ours, small, args):
    """Each cell's speeds and their ratio. A first round warms both up, and chooses whether llama.cpp takes flash."""
    command = [python, PEER, "serve", small, str(args.threads)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (small.parent / "llama.log").open("w") as log,
        subprocess.Popen(command, stderr=log, **pipes) as peer,
        load_ours() as llm,
    ):

        def theirs(streams, flash):
            print(streams, flash, file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline()):
                raise SystemExit(f"llama.cpp failed. See {log.name}.")
            return float(answer)

        results = {}
        for cell in reversed(args.cells):  # decoding first, so that no timed prefill is the first to touch the weights
            streams, rounds = CELLS[cell], []
            flash = max((0, 1), key=functools.partial(theirs, streams))
            our_speed(llm, streams)
            for _ in range(args.rounds):
                ours, other = our_speed(llm, streams), theirs(streams, flash)
                rounds.append((ours, other, ours / other))
                print(
                    f"{small.parent.name}/{small.stem}, {cell}: {ours:.1f} against {other:.1f} (flash {flash})",
                    file=sys.stderr,
                )
            results[cell] = [statistics.median(each) for each in zip(*rounds, strict=True)]
    return results


def start(description, names, **flags):
    """Reads the command line, and installs llama.cpp. Returns the arguments, the peers' Python and llama.cpp's tree."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--scratch", type=lambda text: Path(text).absolute(), default=".bench")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--threads", type=int, default=host.default_threads())
    parser.add_argument("--torch", default="torch", help="the requirement for the peers' torch")
    flags |= {"keep": "leave the files for the next run", "prepare": "only make the files, and keep them"}
    for flag, text in flags.items():
        parser.add_argument(f"--{flag}", action="store_true", help=text)
    args = parser.parse_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"nothing is named {', '.join(unknown)}")
    args.names = args.names or names
    args.scratch.mkdir(parents=True, exist_ok=True)
    python = peers.install(args.scratch, args.torch)
    (tree,) = args.scratch.glob("llama_cpp_python-*/vendor/llama.cpp")
    return args, python, tree


def row(labels, results, args):
    cells = (f"{ours:.1f} / {other:.1f} = **{ratio:.2f}**" for ours, other, ratio in map(results.get, args.cells))
    print(line := f"| {' | '.join([*labels, *cells])} |", file=sys.stderr, flush=True)
    return line


def print_table(labels, rows, args):
    if rows:
        print(f"Tokens a second, on {args.threads} threads of {Target.host().arithmetic}:\n")
        print(
            f"| {' | '.join([*labels, *args.cells])} |", "|---" * (len(labels) + len(args.cells)) + "|", *rows, sep="\n"
        )


def main():
    (args, python, tree), rows = start(__doc__, SHAPES, whole="cut nothing, on a machine with the room"), []
    os.environ["ABREAST_CACHE_DIR"] = str(cache := args.scratch / "families/cache")
    for name in args.names:
        config, place = SHAPES[name].config(not args.whole), args.scratch / "families" / (name + "-whole" * args.whole)
        layers = f"{config['num_hidden_layers']} of {SHAPES[name].whole['num_hidden_layers']}"
        try:
            folder, small = prepare(python, tree, place, config)
            ours = functools.partial(load, folder, args.threads)
            if args.prepare:
                ours().close()
                peers.run(python, PEER, "load", small, log=place / "llama.log")
            else:
                rows.append(row([name, layers], measure(python, ours, small, args), args))
        finally:
            if not (args.keep or args.prepare):
                delete(place, cache)
    print_table(["Abreast / llama.cpp", "layers"], rows, args)


if __name__ == "__main__":
    main()
