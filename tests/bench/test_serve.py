"""`abreast bench serve` against our server, and against a stand-in whose times are known."""

import http.server
import json
import random
import socket
import threading
from types import SimpleNamespace

import pytest

from abreast.bench import client, load
from abreast.bench.client import Outcome
from abreast.cli.main import main

from support.server import serving


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_against_our_server(tiny, tmp_path, monkeypatch, backend):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    with serving(tiny, api_key=["k"]) as server:
        flags = (
            f"--base-url {server.url}/v1 --backend {backend} --num-prompts 6 --random-input-len 9 --random-output-len 7"
        )
        flags += (
            f" --max-concurrency 2 --request-rate 200 --num-warmups 1 --save-result --result-filename {tmp_path}/r.json"
        )
        assert main(["bench", "serve", *flags.split(), "--metric-percentiles", "50,99.9", "--goodput", "ttft:1e6"]) == 0
        assert server.metric("generation_tokens_total") == 49
    figures = json.loads((tmp_path / "r.json").read_text())
    assert (figures["completed"], figures["total_output_tokens"], figures["model_id"]) == (6, 42, "tiny")
    assert figures["p50_ttft_ms"] == figures["median_ttft_ms"] > 0 and "p99.9_itl_ms" in figures
    assert figures["request_goodput"] == figures["request_throughput"]


def test_the_figures():
    outcomes = [Outcome([0.1, 0.2, 0.5], 10, 5), Outcome([0.3], 10, 1), Outcome(error="broke")]
    figures = load.report(outcomes, 2.0, list(load.METRICS), [100], {"ttft": 200})
    expected = {"failed": 1, "output_throughput": 3, "request_goodput": 0.5, "mean_ttft_ms": 200, "mean_tpot_ms": 100}
    expected |= {"mean_itl_ms": 200, "p100_itl_ms": 300, "median_e2el_ms": 400, "total_token_throughput": 13}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_concurrency_is_reached_and_not_passed():
    barrier, lock, counts = threading.Barrier(3), threading.Lock(), [0]

    def call():
        with lock:
            counts.append(counts[-1] + 1)
        barrier.wait(30)
        with lock:
            counts.append(counts[-1] - 1)
        return Outcome()

    load.drive([call] * 12, load.Arrivals(float("inf"), 1, 3), random.Random(0), show=False)
    assert max(counts) == 3 and len(counts) == 25


def test_a_stream_that_breaks_off_is_a_failure(capsys):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'data: {"choices": [{"text": "a"}]}\n\n')

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        flags = ["bench", "serve", "--port", str(server.server_port), "--model", "m", "--num-prompts", "2"]
        assert main(flags) == 1
        server.shutdown()
    assert "Every request failed, the first with the stream broke off" in capsys.readouterr().err
    assert main([*flags, "--ready-check-timeout-sec", "0"]) == 1 and "cannot be reached" in capsys.readouterr().err


def test_it_waits_while_a_server_loads_its_model():
    statuses = [503, 200]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0))
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "m"}]}')

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        listed = client.Client(f"http://127.0.0.1:{server.server_port}", {}).models(30)
        server.shutdown()
    assert listed == [{"id": "m"}] and not statuses


def test_it_waits_for_a_server_until_the_time_is_up(monkeypatch, capsys):
    slept = []
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and never listens
        assert main(["bench", "serve", "--port", str(closed.getsockname()[1]), "--ready-check-timeout-sec", "30"]) == 1
    said = capsys.readouterr().err
    assert sum(slept) == 30 and said.count("waiting up to 30 s") == 1 and "cannot be reached" in said
