"""Runs Abreast and its peers in turn, and writes the tables and chart of the docs. Run nothing else meanwhile."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from abreast.backends.cpu.compiler.target import Target
from abreast.system import host
from comparison import limits, peers, report, serving
from comparison.cells import CELLS, PRECISIONS, QUICK, ROWS, SMALL
from comparison.engines import ENGINES
from comparison.models import model_folder

LACKS = {("CTranslate2", "int4"), ("transformers", "int8"), ("transformers", "int4")}


def files(args, python, model, precision):
    """For each engine that takes part. The other peers' converters need a real tokenizer, so they run one model."""
    names = ["Abreast", "llama.cpp", *(it for it in args.peers if model == SMALL and (it, precision) not in LACKS)]
    folder = model_folder(args.scratch, model)
    return {name: peers.converted(python, args.scratch, folder, name, precision) for name in names}


def measure(args, python, paths, precision, cells, machine):
    """For each cell, each engine's speed in each round; and the most that the machine allowed."""
    allowance = limits.Allowance(paths["Abreast"], precision)
    with contextlib.ExitStack() as stack:
        log, workers = stack.enter_context((args.scratch / "engines.log").open("a")), {}
        for name, path in paths.items():
            command = [sys.executable if name == "Abreast" else python, "-m", "comparison.engines"]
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
            print(f"{paths['Abreast'].name}, {precision}, {cell}: {name} {float(answer):.1f} ({took})", file=sys.stderr)
            return float(answer)

        for worker in workers.values():
            worker.stdout.readline()  # none is timed while another loads
        names, speeds, peaks = list(paths), {cell: {name: [] for name in paths} for cell in cells}, []
        for turn in range(args.rounds):
            for cell in reversed(cells):  # decoding first, so that no timed prefill is the first to touch the weights
                peaks.append(machine.peaks(allowance.held))
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    speeds[cell][name].append(ask(name, cell))
    best = limits.Peaks(*map(max, zip(*peaks, strict=True)))
    cells = {cell: {"speeds": speeds[cell], "limit": allowance.speed(CELLS[cell], best)} for cell in cells}
    return {"cells": cells, "peaks": best._asdict()}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--scratch", type=lambda text: Path(text).absolute(), default=".bench", help="takes 40 GB")
    add("--quick", action="store_true", help="four rows against llama.cpp, in under ten minutes once that is built")
    add("--models", nargs="+", choices=list(dict(ROWS.keys())), help="only these")
    add("--precisions", nargs="+", choices=PRECISIONS, help="only these")
    add("--peers", nargs="*", choices=list(ENGINES)[2:], help="beside llama.cpp (default: all)")
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=host.default_threads())
    add("--prepare", action="store_true", help="only install, convert and pack")
    add("--torch", default="torch", help="the requirement for the peers' torch")
    args = parser.parse_args()
    args.is_whole = not (args.quick or args.models or args.precisions or args.peers is not None)
    if args.peers is None:
        args.peers = [] if args.quick else list(ENGINES)[2:]
    return args


def main():
    args = parse_arguments()
    args.scratch.mkdir(parents=True, exist_ok=True)
    os.environ["ABREAST_CACHE_DIR"] = str(args.scratch / "cache")
    python = peers.install(args.scratch, args.torch, args.peers)
    rows = {
        (model, precision): cells
        for (model, precision), cells in (QUICK if args.quick else ROWS).items()
        if model in (args.models or [model]) and precision in (args.precisions or [precision])
    }
    paths = {row: files(args, python, *row) for row in rows}
    if args.prepare:
        for (_, precision), path in paths.items():
            ENGINES["Abreast"](str(path["Abreast"]), precision, args.threads).llm.close()
        return
    machine = limits.Machine(args.threads)
    run = {"machine": f"{args.threads} threads of {Target.host().name} ({Target.host().label})", "rounds": args.rounds}
    run |= {"versions": peers.versions(python, args.peers), "rows": []}
    for (model, precision), cells in rows.items():
        measured = measure(args, python, paths[model, precision], precision, cells, machine)
        run["rows"].append({"model": model, "precision": precision, **measured})
        (args.scratch / "run.json").write_text(json.dumps(run, indent=1))
    if served := paths.get((SMALL, "int8")):
        run["serving"] = serving.measure(
            args.scratch, served["llama.cpp"], args.threads, 1 if args.quick else args.rounds
        )
    (args.scratch / "run.json").write_text(json.dumps(run, indent=1))
    print(report.tables(run))
    if args.is_whole:
        report.write_docs(run, peers.ROOT.parent / "docs")


if __name__ == "__main__":
    main()
