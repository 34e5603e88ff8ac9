"""``abreast chat --url``, against our own server and a stand-in for others."""

import contextlib
import io
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from abreast.chat import terminal

from support.processes import in_process, refusal
from support.server import serving

KEY = "hunter2-key"


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, {"max_model_len": 120}, api_key=[KEY]) as client:
        yield client


@pytest.fixture
def chat(capsys, monkeypatch):
    for name in ("VLLM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ABREAST_API_KEY", KEY)

    def piped(text, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(text.encode()))))
        done = in_process(capsys, "chat", *flags)
        assert KEY not in done.stderr
        return done

    return piped


def test_it_replies_and_drops_turns_as_a_local_chat_does(chat, server, tiny):
    lines, flags = "1\n2\n3\n4\n5\n" + "y" * 200 + "\n6\n", ["--system", "S", "--max-tokens", 6, "--ignore-eos"]
    flags += ["--logit-bias", json.dumps(dict.fromkeys(range(97, 123), 50))]
    remote = chat(lines, "--url", server.url, *flags)
    local = chat(lines, tiny, "--device", "cpu", "--max-model-len", 120, *flags)
    assert (remote.returncode, remote.stdout) == (1, local.stdout) and len(set(local.stdout.split())) > 1
    notices = [[it for it in done.stderr.splitlines() if "dropped" in it or "cut" in it] for done in (remote, local)]
    assert notices[0] == notices[1] and "oldest turn was dropped" in remote.stderr
    assert "too long" in remote.stderr and "demonstration" not in remote.stderr


@pytest.mark.parametrize("url", ["{}/", "{}/v1", "{}/v1/", "{}/v1/chat/completions", "127.0.0.1:{port}"])
def test_each_form_of_the_url(chat, server, url):
    flags = "--url", url.format(server.url, port=server.port), "--max-tokens", 2, "--logit-bias", '{"120": 100}'
    assert chat("a", "tiny", *flags).stdout == "xx\n"


def test_errors_before_the_first_line(chat, server, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot be reached" in refusal(chat("", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}"))
    for flags, said in [
        (["--url", server.url, "--api-key", "wrong"], "refuses the key"),
        (["--url", server.url, "--api-key", ""], "wants a key"),
        (["--url", server.url, "--api-key", f"{KEY}\nx"], "line break"),
        (["--url", f"http://me:{KEY}@127.0.0.1:{server.port}"], "password"),
        (["--url", f"{server.url}/elsewhere"], "HTTP 404"),
        (["--url", "gpt2"], "is no URL"),
        (["--url", server.url, "tiyn"], "Did you mean 'tiny'"),
        (["--url", server.url, "-q", "int8", "--swap-space", 1], "--quantization and --swap-space cannot work"),
        (["--api-key", KEY], "Add its --url"),
    ]:
        assert said in refusal(chat("a", *flags))
    monkeypatch.delenv("ABREAST_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert chat("a", "--url", server.url, "--max-tokens", 1).returncode == 0


def test_ctrl_c_stops_the_reply_and_keeps_what_was_said(chat, other, monkeypatch):
    def show(text, stream=None):
        if text == "two":
            raise KeyboardInterrupt

    other.replies = [[{"content": "one"}, {"content": "two"}, "wait"], [{"content": "ok"}, "stop"]]
    monkeypatch.setattr(terminal, "show", show)
    assert chat("a\nb", "--url", other.url).returncode == 0 and other.hung_up.wait(30)
    assert [it["content"] for it in other.bodies[1]["messages"]] == ["a", "onetwo", "b"]


class Other(BaseHTTPRequestHandler):
    """A server without /tokenize. A reply is a status with its message, or the steps of a stream."""

    def log_message(self, *_):
        pass

    def answer(self, status, value=None):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"" if value is None else json.dumps(value).encode())

    def do_GET(self):
        self.answer(200, {"data": self.server.models})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions":
            return self.answer(404)
        self.server.bodies.append(body)
        if isinstance(reply := self.server.replies.pop(0), tuple):
            return self.answer(reply[0], {"error": {"message": reply[1]}})
        self.answer(200)
        for step in reply:
            if step == "wait":
                with contextlib.suppress(ConnectionError):
                    self.rfile.read(1)
                return self.server.hung_up.set()
            choice = {"delta": {}, "finish_reason": step} if step == "stop" else {"delta": step}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())


@pytest.fixture
def other():
    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as server:
        server.url, server.bodies, server.hung_up = f"http://127.0.0.1:{server.server_port}", [], threading.Event()
        server.models = [{"id": "nomic-embed"}, {"id": "e5", "task": "embed"}, {"id": "first"}, {"id": "b:latest"}]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_chat_model_is_chosen_and_reasoning_stays_out_of_the_reply(chat, other):
    other.replies = [[{field: "hm"}, {"content": "4"}, "stop"] for field in ("reasoning", "reasoning_content")] * 2
    done = chat("a\nb", "--url", other.url)
    assert done.stdout == "4\n4\n" and done.stderr.count("<think>\nhm\n</think>") == 2
    assert other.bodies[1]["model"] == "first" and "temperature" not in other.bodies[1]
    assert [it["content"] for it in other.bodies[1]["messages"]] == ["a", "4", "b"]
    assert chat("a", "b", "--url", other.url).returncode == 0 and other.bodies[2]["model"] == "b:latest"
    assert "It has first, b:latest" in refusal(chat("a", "e5", "--url", other.url))
    del other.models[2:]
    assert "serves no chat model" in refusal(chat("a", "--url", other.url))


def test_the_chat_goes_on_after_a_full_context_or_a_failure(chat, other):
    fine, full = [{"content": "r"}, "stop"], (400, "the request exceeds the available context size")
    other.replies = [fine, fine, full, fine, (500, f"No, {KEY}\x1b[2J"), [{"content": "half"}], *[full] * 3, fine]
    done = chat("1\n2\n3\n4\n5\n6\n7", "--url", other.url)
    assert (done.returncode, done.stdout) == (1, "r\nr\nr\nhalf\nr\n") and done.stderr.count("was dropped") == 1
    assert "HTTP 500: No, ***?[2J" in done.stderr and "broke off" in done.stderr and "context size" in done.stderr
    assert [it["content"] for it in other.bodies[-1]["messages"]] == ["2", "r", "3", "r", "7"]
