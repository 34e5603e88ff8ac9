"""The log, request ids, the line of statistics, and the metrics of HTTP and of speculation."""

import asyncio
import contextlib
import http.client
import json
import logging
import os
import re
import signal
import socket
import subprocess
import threading
import warnings
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from abreast.core.notices import notice, progress
from abreast.engine.replicas import schedulers_of
from abreast.server.logs import server_log

from support.hub import serving_hub
from support.processes import COMMAND, in_process
from support.ranks import eventually
from support.server import COMPLETE, HELLO, adjustable_clock, serving, serving_several

KEY = {"Authorization": "Bearer SECRET"}
SHORT = {"prompt": "abc", "max_tokens": 2, "ignore_eos": True}
REPEATS = {"prompt": "a" * 20, "max_tokens": 60, "allowed_token_ids": [97]}
HOSTILE = "a\r\nforged \x1b[2J\x9b\u2028"


async def failing(request, call_next):
    if request.url.path == "/fail":
        raise RuntimeError(HOSTILE)
    return await call_next(request)


@pytest.fixture(scope="module")
def server(tiny):
    options = {"uvicorn_log_level": "info", "enable_log_requests": True, "allowed_origins": ["https://app.example"]}
    with serving(tiny, {"speculative_config": True}, [failing], api_key=["SECRET"], **options) as client:
        yield client


@contextlib.contextmanager
def logged(capsys, log_format="json"):
    """Yields a function that gives the lines so far."""
    parts = []

    def lines():
        parts.append(capsys.readouterr().err)
        text = "".join(parts)
        assert not re.search("[\r\x1b\x9b\u2028]|SECRET", text)
        return [json.loads(line) if log_format == "json" else line for line in text.splitlines()]

    capsys.readouterr()
    with server_log(log_format):
        yield lines


def samples(server, name):
    families = text_string_to_metric_families(server.call("/metrics").text)
    return [it for family in families for it in family.samples if it.name == name]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        (COMPLETE, SHORT, KEY, 200),
        (COMPLETE, SHORT | {"stream": True}, KEY, 200),
        (COMPLETE, b"{", KEY, 400),
        (COMPLETE + "?key=SECRET", SHORT, {}, 401),
        (COMPLETE, SHORT, KEY | {"Origin": "https://other.example"}, 403),
        ("/nothing%0a%1b" + "x" * 5000, None, KEY, 404),
        (COMPLETE, SHORT, KEY | {"Content-Length": str(1 << 30)}, 413),
        ("/fail", None, KEY, 500),
    ],
    ids=lambda it: str(it)[:20],
)
def test_a_requests_id_is_echoed_and_is_on_all_its_lines(server, capsys, request, path, body, headers, status):
    own = f'mine "{request.node.callspec.indices["path"]}"'
    with logged(capsys) as lines:
        response = server.call(path, body, headers | {"X-Request-Id": own})
        assert (response.status, response.getheader("x-request-id")) == (status, own)
        count = 2 if status in (200, 500) else 1  # the prompt, or the traceback
        eventually(lambda: len([it for it in lines() if it.get("request_id") == own]) == count)
        (access,) = [it for it in lines() if it.get("request_id") == own and it["logger"] == "abreast.access"]
    assert (access["status"], access["path"], access["complete"]) == (status, path.partition("?")[0][:200], True)
    assert abs(datetime.fromisoformat(access["time"]) - datetime.now().astimezone()).total_seconds() < 60


def test_an_id_is_made_if_none_is_usable_and_clients_can_read_it(server):
    given = [{}, *({"X-Request-Id": it} for it in ("", "x" * 201, "a\x1b[2J", "a\tb", "é"))]
    made = {server.call("/health", None, headers).getheader("x-request-id") for headers in given}
    assert len(made) == len(given) and all(re.fullmatch("[0-9a-f]{32}", it) for it in made)
    mine = {"model": "tiny", "max_tokens": 1, "messages": HELLO, "extra_headers": {"X-Request-Id": "mine"}}
    assert server.openai(key="SECRET").chat.completions.create(**mine)._request_id == "mine"
    assert server.anthropic("SECRET").messages.create(**mine)._request_id == "mine"
    from_page = server.call("/health", None, {"Origin": "https://app.example"})
    assert from_page.getheader("access-control-expose-headers") == "x-request-id"


def test_a_client_that_leaves_is_logged(server, capsys):
    with logged(capsys) as lines:
        server.send(COMPLETE, b"{", KEY | {"Content-Length": "9"}).close()
        (entry,) = eventually(lambda: [it for it in lines() if it.get("status") == 499])
    assert entry["complete"] is False


def test_a_request_that_outlasts_the_drain_gets_503_with_its_id(tiny):
    arrived = threading.Event()

    async def stuck(request, call_next):
        arrived.set()
        await asyncio.Event().wait()

    with serving(tiny, middleware=[stuck], drain_seconds=0) as server:
        connection = server.send(COMPLETE, SHORT, {"X-Request-Id": "late"})
        assert arrived.wait(30)
    with contextlib.closing(connection):
        response = connection.getresponse()
    assert (response.status, response.getheader("x-request-id")) == (503, "late")


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_every_source_gives_one_entry_and_no_text_forges_another(capsys, log_format):
    def fail():
        raise RuntimeError(HOSTILE)

    with logged(capsys, log_format) as lines, warnings.catch_warnings():
        warnings.simplefilter("always")
        notice(HOSTILE, "Mend it.")
        logging.getLogger("huggingface_hub.file_download").warning(HOSTILE)
        logging.getLogger("asyncio").error(HOSTILE)
        warnings.warn(HOSTILE, stacklevel=1)
        (thread := threading.Thread(target=fail)).start()
        thread.join()
        bar = progress("forged", 2, delay=0)
        found = lines()
        bar.close()
    if log_format == "text":
        assert "    RuntimeError: a" in found
        levels = [re.match(r"[\d-]{10}T[\d:.+-]{18} (\w+) ", it)[1] for it in found if not it.startswith("    ")]
    else:
        assert found[1]["message"] == HOSTILE.strip() and f"RuntimeError: {HOSTILE}" in found[4]["traceback"]
        levels = [it["level"] for it in found]
    assert levels == ["WARNING", "WARNING", "ERROR", "WARNING", "ERROR", "INFO"]


def test_a_refusal_at_the_start_is_json_too(capsys):
    done = in_process(capsys, "serve", "./missing", "--port", 0, "--log-format", "json", "--max-log-len", 1)
    entries = [json.loads(line) for line in done.stderr.splitlines()]
    assert done.returncode == 1 and [it["level"] for it in entries] == ["INFO", "ERROR"]
    assert "missing" in entries[1]["message"] and "traceback" not in entries[1]


def test_statuses_are_counted_under_a_bounded_set_of_labels(server):
    def counts():
        found = samples(server, "http_requests_total")
        return {tuple(it.labels[name] for name in ("method", "handler", "status", "code")): it.value for it in found}

    before = counts()
    for index in range(3):
        server.call(COMPLETE, SHORT)
        server.call(f"/made-up-{index}", None, KEY)
        server.call(f"/v1/models/made-up-{index}", None, KEY)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request(("LOCK", "MOVE", "COPY")[index], "/health", headers=KEY)
            connection.getresponse().read()
    server.call(COMPLETE, SHORT, KEY)
    added = {
        ("POST", COMPLETE, "4xx", "401"): 3,
        ("POST", COMPLETE, "2xx", "200"): 1,
        ("GET", "none", "4xx", "404"): 3,
        ("GET", "/v1/models/{name:path}", "4xx", "404"): 3,
        ("other", "/health", "4xx", "405"): 3,
    }
    eventually(lambda: added == {key: counts().get(key, 0) - before.get(key, 0) for key in added})
    assert "made-up" not in server.call("/metrics").text


def assert_speculation_is_counted(server, service):
    schedulers = schedulers_of(service.engine)
    for name, own in (("draft", "drafted"), ("accepted", "accepted")):
        found = samples(server, f"vllm:spec_decode_num_{name}_tokens_total")
        (value,) = [it.value for it in found if it.labels["model_name"] == service.names[0]]
        assert value == sum(getattr(it, own) for it in schedulers) > 0
    drafts, places = (
        [it.value for it in samples(server, name) if it.labels["model_name"] == service.names[0]]
        for name in ("vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_per_pos_total")
    )
    assert sum(places) == value and drafts[0] >= places[0] and places == sorted(places, reverse=True)


def test_short_requests_give_a_line_of_statistics_for_each_model(tiny, folder, capsys):
    def stats():
        return {it["model"]: it for it in lines() if "generated_tokens" in it}

    with (
        serving_several({"one": tiny, "two": folder}, {"speculative_config": True}, disable_log_stats=False) as server,
        adjustable_clock() as advance,
        logged(capsys) as lines,
    ):
        for _ in range(3):
            server.json(COMPLETE, model="one", **SHORT)
            advance(1)
        server.json(COMPLETE, model="two", **REPEATS)
        advance(10)
        eventually(lambda: len(stats()) == 2)  # no further request is needed
        one, two = stats()["one"], stats()["two"]
        assert [one[it] for it in ("prompt_tokens", "generated_tokens", "finished", "running")] == [12, 6, 3, 0]
        assert f"{6 / one['seconds']:.1f} generated tokens/s" in one["message"] and two["accepted_tokens"] > 0
        assert_speculation_is_counted(server, server.models.services[1])
        advance(60)
        server.models.first.metrics.stats_line.log_if_due()
        assert stats() == {"one": one, "two": two}  # an idle server is silent


@pytest.mark.slow
def test_speculation_is_counted_over_all_replicas(tiny):
    with serving(tiny, {"data_parallel_size": 2, "speculative_config": True}) as server:
        server.json(COMPLETE, **REPEATS | {"prompt": ["a" * 20, "b" + "a" * 19]})
        assert all(it.accepted for it in schedulers_of(server.models.first.engine))
        assert_speculation_is_counted(server, server.models.first)


@pytest.mark.slow
def test_the_command_on_a_unix_socket_logs_only_json_from_the_download_to_the_end(tiny, tmp_path):
    def call(headers):
        with contextlib.closing(http.client.HTTPConnection("proxy.example")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(os.path.relpath(tmp_path / "s"))
            connection.request("POST", COMPLETE, json.dumps(SHORT), headers)
            return connection.getresponse().status

    log = tmp_path / "log"
    flags = "me/tiny", "--device=cpu", "-dp", "2", "--uds=s", "--log-format=json", "--api-key", "other", "SECRET"
    with serving_hub(tiny) as hub, log.open("wb") as file:
        env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        process = subprocess.Popen([*COMMAND, "serve", *flags], stdout=file, stderr=file, cwd=tmp_path, env=env)
        try:
            eventually(lambda: "serving at" in log.read_text() or process.poll() is not None, 240)
            origins = [KEY | {"Origin": f"https://{host}.example"} for host in ("proxy", "other")]
            assert [call(it) for it in (KEY, {}, *origins)] == [200, 401, 200, 403]
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0 and not (tmp_path / "s").exists()
        finally:
            process.kill()
            process.wait()
    text = log.read_bytes().decode()
    entries = [json.loads(line) for line in text.splitlines()]
    assert not re.search("\r|\x1b|SECRET", text) and not any("SECRET" in path for path in hub.seen)
    assert {"abreast", "abreast.access", "uvicorn.error"} <= {it["logger"] for it in entries}
    assert "downloading" in text and "eplica" in text
