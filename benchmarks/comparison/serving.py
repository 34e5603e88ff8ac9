"""Both engines' servers on one GGUF file, under the same load from ``abreast bench serve``."""

import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

CLIENTS, REQUESTS, WORDS, REPLY = 8, 24, 256, 64
FIGURES = {
    "output tokens/s": "output_throughput",
    **{
        f"{label}, p{rank}, ms": f"p{rank}_{key}_ms"
        for label, key in (("first token", "ttft"), ("between tokens", "itl"), ("whole request", "e2el"))
        for rank in (50, 99)
    },
}
_ABREAST = [sys.executable, "-m", "abreast"]


def _commands(scratch, file, threads):
    ours = [*_ABREAST, "serve", file, "--num-threads", threads, "--speculative-config", "false"]
    theirs = [scratch / "build/bin/llama-server", "-m", file, "-t", threads, "-np", CLIENTS, "-c", CLIENTS * 1024]
    return {"Abreast": ours, "llama.cpp": theirs}


def _load(port, seed, requests):
    flags = f"--port {port} --seed {seed} --num-prompts {requests} --max-concurrency {CLIENTS} --input-len {WORDS}"
    flags += f" --output-len {REPLY} --percentile-metrics ttft,itl,e2el --metric-percentiles 50,99"
    with tempfile.TemporaryDirectory() as folder:
        command = [*_ABREAST, "bench", "serve", *flags.split(), "--output-json", f"{folder}/figures.json"]
        subprocess.run(command, check=True, capture_output=True)
        figures = json.loads(Path(folder, "figures.json").read_text())
    assert (figures["completed"], figures["total_output_tokens"]) == (requests, requests * REPLY), figures
    return figures


def measure(scratch, file, threads, rounds):
    """For each engine, the median of each figure."""
    ports, runs = {}, {}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((scratch / "servers.log").open("w"))
        for name, command in _commands(scratch, file, threads).items():
            with socket.create_server(("127.0.0.1", 0)) as spare:
                ports[name] = spare.getsockname()[1]
            command = [*map(str, command), "--host", "127.0.0.1", "--port", str(ports[name])]
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).terminate)
            _load(ports[name], 0, 2)
        for seed in range(1, 1 + rounds):
            for name, port in ports.items():
                runs.setdefault(name, []).append(_load(port, seed, REQUESTS))
    return {
        name: {label: statistics.median(it[key] for it in each) for label, key in FIGURES.items()}
        for name, each in runs.items()
    }
