"""The server's resident memory over many short chats, of which a third hang up.

    python benchmarks/server_memory.py [--requests 20000] MODEL [flags of abreast serve]

The KV cache becomes resident as it is used, so give a small --kv-cache-memory-bytes to see all else.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

CLIENTS, READINGS = 16, 10


def chat(port, seed):
    rng = random.Random(seed)
    text = " ".join("".join(rng.choices("abcdefghij", k=rng.randrange(1, 12))) for _ in range(3))
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2 if seed % 3 else 50, "stream": seed % 2}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        if seed % 3:
            response = connection.getresponse()
            assert response.status == 200 and response.read()
        else:
            time.sleep(rng.random() / 50)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    args, flags = parser.parse_known_args()
    quiet = ["--disable-uvicorn-access-log", "--disable-log-stats"]
    command = [sys.executable, "-m", "abreast", "serve", *flags, *quiet, "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as clients:
        try:
            port = next(int(found[1]) for line in server.stderr if (found := re.search(r"serving at \S+:(\d+)", line)))
            each = args.requests // READINGS
            for done in range(0, args.requests + 1, each):
                list(clients.map(lambda seed: chat(port, seed), range(max(0, done - each), done)))
                memory, seconds = server.memory_info().rss / 2**20, sum(server.cpu_times()[:2])
                print(f"{done:6} requests: {memory:.1f} MiB, {seconds:.1f} s of CPU time", flush=True)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
