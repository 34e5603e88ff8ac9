"""Keys, origins, disconnects, load, faults and signals."""

import contextlib
import gc
import json
import os
import queue
import random
import signal
import socket
import ssl
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from abreast import SamplingParams
from abreast.backends.cpu.executor import CpuExecutor
from abreast.cli.main import main
from abreast.engine.request import Request
from abreast.text.grammar import Grammars

from support.checkpoints import random_ids
from support.ranks import eventually, workers
from support.server import CHAT, COMPLETE, adjustable_clock, assert_released, command, serving

LONG = {"prompt": "x", "max_tokens": 1000, "ignore_eos": True, "seed": 1}


def slowed(monkeypatch, server, seconds):
    backend = server.llm._engine.executor
    monkeypatch.setattr(backend, "run", lambda step: (time.sleep(seconds), type(backend).run(backend, step))[1])


def test_the_key_guards_all_that_generates_or_tokenizes(tiny):
    with serving(tiny, api_key=["one", "密钥"], root_path="/llm") as server:
        for path in (CHAT, COMPLETE, "/", "/tokenize", "/detokenize", "/llm/", "/llm/tokenize", "/health", "/static/x"):
            for headers in ({}, {"Authorization": "Bearer on"}, {"Authorization": "one"}):
                assert server.error(path, {"prompt": "x"}, 401, headers)["code"] == "invalid_api_key"
        gets = "/v1/models", "/llm/tokenizer_info", "/health", "/llm/health", "/metrics", "/"
        assert [server.call(path).status for path in gets] == [401, 401, 200, 200, 200, 200]
        for key in ("one", "密钥"):
            assert (
                server.call("/llm/tokenize", {"prompt": "x"}, {"Authorization": f"Bearer {key}".encode()}).status == 200
            )


def test_other_origins_are_off_unless_asked_for(server, tiny):
    theirs = {"Origin": "https://app.example", "Content-Type": "text/plain"}
    assert "--allowed-origins" in server.error("/tokenize", {"prompt": "x"}, 403, theirs)["message"]
    assert server.call("/v1/models", None, theirs).getheader("access-control-allow-origin") is None
    assert server.call("/tokenize", {"prompt": "x"}, {"Origin": server.url}).status == 200
    with serving(tiny, allowed_origins=["https://app.example"], api_key=[""]) as opened:
        response = opened.call("/tokenize", {"prompt": "x"}, theirs)
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, "https://app.example")


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_work_behind_any_middleware(tiny, monkeypatch, stream):
    async def hides_it(request, call_next):
        return await call_next(request)

    with serving(tiny, middleware=[hides_it]) as server:
        slowed(monkeypatch, server, 0.02)
        connection = server.send(COMPLETE, LONG | {"stream": stream})
        eventually(lambda: server.metric("generation_tokens_total") > 2)
        connection.close()
        assert_released(server)
        assert server.metric("generation_tokens_total") < 200 and server.metric("request_success_total") == 1


def test_a_request_is_one_flow_with_its_priority(tiny, monkeypatch):
    with serving(tiny) as server:
        flows, submit = [], server.llm._engine.submit
        monkeypatch.setattr(server.llm._engine, "submit", lambda it, flow: (flows.append(flow), submit(it, flow)))
        server.json(COMPLETE, prompt=["a", "b"], max_tokens=1, priority=-3)
        server.call(CHAT, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "stream": True}).read()
        assert flows[0] is flows[1] and [(it.priority, it.streams) for it in flows[1:]] == [(-3, False), (0, True)]


def test_a_full_queue_gives_429_and_a_batch_size_counts_prompts(tiny, monkeypatch):
    with serving(tiny, max_queued_sequences=8, dyn_max_batch_size=1) as server:
        slowed(monkeypatch, server, 0.05)
        held = [server.send(COMPLETE, LONG | {"n": 4, "use_beam_search": True}) for _ in range(2)]
        eventually(
            lambda: len(server.llm._engine.scheduler.running) == 4 and server.metric("num_requests_waiting") == 1
        )
        response = server.call(COMPLETE, LONG)
        assert (response.status, response.getheader("retry-after")) == (429, "1")
        for connection in held:
            connection.close()
        assert_released(server)
        assert server.json(COMPLETE, prompt="x", n=8, max_tokens=1)


def test_neither_a_slow_grammar_nor_a_reader_that_never_reads_holds_up_others(server, monkeypatch):
    compiling, release, compile_ = threading.Event(), threading.Event(), Grammars.compile
    monkeypatch.setattr(Grammars, "compile", lambda *given: (compiling.set(), release.wait(), compile_(*given))[2])
    before = server.metric("generation_tokens_total")
    deaf = server.send(COMPLETE, LONG | {"stream": True, "n": 24, "logprobs": 20})  # more than the sockets can hold
    slow = server.send(COMPLETE, {"prompt": "x", "guided_regex": "a"})
    assert compiling.wait(30)
    eventually(lambda: server.metric("generation_tokens_total") == before + 24_000, 120)
    assert server.events(COMPLETE, prompt="x", max_tokens=5)
    release.set()
    assert slow.getresponse().status == 200
    deaf.close()
    assert_released(server)


def test_two_hundred_clients_of_whom_many_misbehave(tiny, llm):
    rng = random.Random(0)
    bodies = [
        {
            "prompt": random_ids(rng.randrange(1, 200), seed % 50),
            "seed": seed,
            "max_tokens": rng.randrange(1, 60),
            "logprobs": 0,
        }
        for seed in range(200)
    ]
    alone = [
        llm.generate([it["prompt"]], SamplingParams(**{k: v for k, v in it.items() if k != "prompt"}))[0].outputs[0]
        for it in bodies
    ]

    def requests_in_memory():
        gc.collect()
        return sum(type(each) is Request for each in gc.get_objects())

    before = requests_in_memory()

    def client(index):
        body = bodies[index] | {"stream": bool(index % 2)}
        if index % 3 == 0:
            with contextlib.closing(server.send(COMPLETE, body | {"max_tokens": 500})):
                time.sleep(rng.random() / 2)
        elif index % 7 == 0:
            server.error(COMPLETE, rng.choice([b"{", body | {"prompt": [999]}, body | {"top_p": 2}]))
        else:
            events = server.events(COMPLETE, **body) if body["stream"] else [server.json(COMPLETE, **body)]
            choices = [event["choices"][0] for event in events]
            assert "".join(it["text"] for it in choices) == alone[index].text
            logprobs = [next(iter(it.values())).logprob for it in alone[index].logprobs]
            assert [value for it in choices for value in it["logprobs"]["token_logprobs"]] == logprobs

    with (
        serving(tiny, {"kv_cache_memory_bytes": "128KiB", "max_model_len": 300}) as server,
        ThreadPoolExecutor(200) as threads,
    ):
        list(threads.map(client, range(200)))
        assert_released(server)
        assert server.metric("num_preemptions_total") > 0
        server.json(COMPLETE, prompt="x", max_tokens=1)
        eventually(lambda: requests_in_memory() <= before + 1)


def test_health_follows_progress_and_not_the_length_of_a_step(tiny, monkeypatch):
    with serving(tiny, {"distributed_timeout_seconds": 600}) as server, adjustable_clock() as advance:
        backend, orders, done = server.llm._engine.executor, queue.Queue(), queue.Queue()
        run = backend.run

        def long_step(step):
            """Makes progress once for each True that it is sent."""
            while orders.get(timeout=60):
                done.put(run(step))
            return run(step)

        def make_progress():
            orders.put(True)
            done.get(timeout=60)

        monkeypatch.setattr(backend, "run", long_step)
        waiting = server.send(COMPLETE, {"prompt": "x", "max_tokens": 1})
        for _ in range(3):
            make_progress()
            advance(400)
            assert server.call("/health").status == 200
        advance(400)
        assert server.call("/health").status == 503
        orders.put(False)
        assert waiting.getresponse().status == 200 and server.call("/health").status == 200
        monkeypatch.setattr(backend, "run", None)
        assert [server.call(COMPLETE, {"prompt": "x"}).status for _ in range(4)] == [500, 500, 500, 503]
        assert "TypeError" in server.error("/health", None, 503)["message"]


def test_a_stream_survives_a_rank_and_health_fails_once_they_are_given_up(tiny, llm, monkeypatch):
    expected = llm.generate("x", SamplingParams(max_tokens=60, seed=1, ignore_eos=True))[0].outputs[0].text
    with serving(tiny, {"tensor_parallel_size": 2}) as server:
        group, steps, deaths = server.llm._engine.executor, [], {20}

        def run(step):
            steps.append(step)
            if len(steps) in deaths and workers():
                workers()[1].kill()
            return type(group).run(group, step)

        monkeypatch.setattr(group, "run", run)
        assert (
            "".join(it["choices"][0]["text"] for it in server.events(COMPLETE, **LONG | {"max_tokens": 60})) == expected
        )
        assert len(group._failures) == 1 and server.call("/health").status == 200
        deaths = range(10_000)
        assert "given up" in server.events(COMPLETE, **LONG)[-1]["error"]["message"]
        assert server.error("/health", None, 503) and server.error(COMPLETE, LONG, 503)


def test_the_command_with_zhilights_flags_drains_on_sigterm_and_logs_no_prompt(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nasync def stamp(request, call_next):\n    response = await call_next(request)\n"
        "    response.headers['x-mine'] = os.environ['B']\n    return response\n"
    )
    flags = [
        "--model-path",
        tiny,
        "--api-key",
        "",
        "--served-model-name",
        "a",
        "b",
        "--response-role",
        "bot",
        "-tp",
        "-1",
    ]
    flags += ["--environ", "A=1;B=2", "--middleware", "mine.stamp", "--dyn-max-batch-size", 8, "--dyn-max-beam-size", 4]
    flags += [
        "--ignore-eos",
        "--enable-cpm-chat",
        "--disable-flash-attention",
        "--disable-tensor-parallel",
        "-q",
        "AutoInt8",
    ]
    flags += [
        "--enable-prefix-caching",
        "--max-model-len",
        8192,
        "--disable-log-requests",
        "--reasoning-parser",
        "deepseek-r1",
    ]
    with command(tmp_path / "log", *flags, cwd=tmp_path) as server:
        assert {it.laddr.ip for it in psutil.Process(server.process.pid).net_connections()} == {"127.0.0.1"}
        response = server.send(
            CHAT, {"model": "b", "messages": [{"role": "user", "content": "secret"}], "n": 8, "stream": True}
        ).getresponse()
        assert response.getheader("x-mine") == "2" and b'"role":"bot"' in response.readline()
        server.process.send_signal(signal.SIGTERM)
        rest = response.read()
        assert rest.count(b'"finish_reason":"length"') == 8 and rest.endswith(b"[DONE]\n\n")
        assert server.process.wait(30) == 0
    log = (tmp_path / "log").read_text()
    assert "secret" not in log and "Traceback" not in log and log.count("has no effect") == 3


def test_https_with_a_key_from_the_environment_and_logged_prompts(tiny, tmp_path):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    flags = "--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem", "--enable-log-requests", "--max-log-len", 4
    with command(tmp_path / "log", tiny, *flags, cwd=tmp_path, env=os.environ | {"VLLM_API_KEY": "k"}) as server:
        context = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        url, body = f"https://127.0.0.1:{server.port}{COMPLETE}", json.dumps({"prompt": "a\nbcdef"}).encode()
        assert opener.open(urllib.request.Request(url, body, {"Authorization": "Bearer k"})).status == 200
        with pytest.raises(urllib.error.HTTPError, match="401"):
            opener.open(url, body)
    assert r": 'a\nbc', n=1" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--pip x", "run pip yourself"),
        ("--zhilight-version 0.4", "run pip yourself"),
        ("--middleware no.such", "cannot be imported"),
        ("--ssl-certfile missing.pem", "HTTPS cannot be set up"),
        ("--environ A", "NAME=VALUE"),
        ("--port {port}", "another --port"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_is_opened(flags, said, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./missing", *flags.format(port=taken.getsockname()[1]).split()]) == 1
    assert said in capsys.readouterr().err


def test_it_does_not_listen_if_the_worst_step_fails(tiny, monkeypatch, capsys):
    def fail(backend, step):
        if step.positions.max() < 1000:  # the kernels' self-test
            return run(backend, step)
        raise RuntimeError(f"the real cause, with {len(step.tokens)} tokens up to {step.positions.max()}")

    run = CpuExecutor.run
    monkeypatch.setattr(CpuExecutor, "submit", fail)
    assert main(["serve", str(tiny), "--port", "0", "--device", "cpu"]) == 1
    said = capsys.readouterr().err
    assert "RuntimeError: the real cause, with 512 tokens up to 1023" in said and "serving at" not in said


@pytest.mark.parametrize(
    ("flags", "ranks"), [("", 8), ("-pp 2", 4), ("--pipeline-layers 12,18", 4), ("--pipeline-layers 12,18 -dp 2", 2)]
)
def test_all_gpus_are_shared_out_among_stages_and_replicas(monkeypatch, flags, ranks):
    started = []
    monkeypatch.setattr("abreast.cli.serve.count_gpus", lambda: 8)
    monkeypatch.setattr(
        "abreast.server.run.serve", lambda served: started.append(served[0].options.tensor_parallel_size)
    )
    assert main(["serve", "-tp", "-1", *flags.split()]) == 0 and started == [ranks]
