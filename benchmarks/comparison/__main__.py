"""Runs Abreast and its peers in turn, and writes the table and chart of the docs. Run nothing else meanwhile."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import random_checkpoints

from abreast.backends.cpu.compiler.target import Target
from abreast.options.config import EngineConfig
from abreast.options.names import DEFAULT_MODEL
from abreast.runner.model import open_model
from abreast.system import host
from comparison import limits, peers, report
from comparison.cells import CELLS, PRECISIONS
from comparison.engines import ENGINES

LACKS = {("CTranslate2", "int4"), ("transformers", "int8"), ("transformers", "int4")}


def model_folder(scratch, name):
    """The larger model has random weights, and the smaller one's tokenizer, which the converters know."""
    small, folder = open_model(EngineConfig(DEFAULT_MODEL)).folder, scratch / name
    if not folder.exists():
        shutil.rmtree(part := scratch / f"{name}.part", ignore_errors=True)
        if name == "1B":
            config = json.loads((small / "config.json").read_text()) | random_checkpoints.LLAMA_1B
            random_checkpoints.write(part, config)
        others = shutil.ignore_patterns("config.json", "*.safetensors") if name == "1B" else None
        shutil.copytree(small, part, ignore=others, dirs_exist_ok=True)
        part.rename(folder)
    return folder


def measure(args, python, folder, precision, machine, peaks):
    """The first round computes each cell's context, and does not count."""
    with contextlib.ExitStack() as stack:
        log, workers = stack.enter_context((args.scratch / "engines.log").open("a")), {}
        names = [name for name in args.engines if (name, precision) not in LACKS]
        paths = {name: peers.converted(python, args.scratch, folder, name, precision) for name in names}
        for name, path in paths.items():
            command = [sys.executable if name == "Abreast" else python, "-m", "comparison.engines", "serve"]
            command += [name, path, precision, str(args.threads)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            workers[name] = stack.enter_context(
                subprocess.Popen(command, cwd=peers.ROOT, env=os.environ | peers.QUIET, **pipes)
            )

        def ask(name, cell):
            began = time.perf_counter()
            print(cell, file=workers[name].stdin, flush=True)
            if not (answer := workers[name].stdout.readline()):
                raise SystemExit(f"{name} failed. See {log.name}.")
            took = f"{time.perf_counter() - began:.1f} s"
            print(f"{folder.name}, {precision}, {cell}: {name} {float(answer):.1f} ({took})", file=sys.stderr)
            return float(answer)

        def turn_of(cell, order):
            """A shared machine's bandwidth can double within seconds, so the limit is taken on both sides of us."""
            speeds = {}
            for name in order:
                peaks.extend([machine.peaks()] if name == "Abreast" else [])
                speeds[name] = ask(name, cell)
                peaks.extend([machine.peaks()] if name == "Abreast" else [])
            limit = allowed([*map(statistics.mean, zip(*peaks[-2:], strict=True))])[cell]
            return speeds | {"share": speeds["Abreast"] / limit}

        rounds, allowed = [], limits.allowance(folder, precision)
        for turn in range(1 + args.rounds):
            order = names[turn % len(names) :] + names[: turn % len(names)]
            rounds.append({cell: turn_of(cell, order) for cell in CELLS})
    return {
        cell: {name: statistics.median(each[cell][name] for each in rounds[1:]) for name in (*names, "share")}
        for cell in CELLS
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=lambda text: Path(text).absolute(), default=".bench", help="takes 20 GB")
    parser.add_argument("--models", nargs="+", choices=report.TARGETS, default=list(report.TARGETS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument(
        "--peers", nargs="*", choices=list(ENGINES)[2:], default=list(ENGINES)[2:], help="and llama.cpp"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=host.default_threads())
    parser.add_argument("--torch", default="torch", help="the requirement for the peers' torch")
    args = parser.parse_args()
    args.engines = [*list(ENGINES)[:2], *args.peers]
    args.scratch.mkdir(parents=True, exist_ok=True)
    python, machine, peaks = peers.install(args.scratch, args.torch), limits.Machine(args.threads), []
    folders = {name: model_folder(args.scratch, name) for name in args.models}
    run = {"machine": f"{args.threads} threads of {Target.host().name} ({Target.host().label})", "rounds": args.rounds}
    run["speeds"] = {
        name: {precision: measure(args, python, folder, precision, machine, peaks) for precision in args.precisions}
        for name, folder in folders.items()
    }
    run |= {"peaks": [*map(statistics.median, zip(*peaks, strict=True))], "versions": peers.versions(python)}
    (args.scratch / "run.json").write_text(json.dumps(run, indent=1))
    print(report.table(run))
    if all(getattr(args, name) == parser.get_default(name) for name in ("models", "precisions", "peers")):
        report.write_docs(run, peers.ROOT.parent / "docs")


if __name__ == "__main__":
    main()
