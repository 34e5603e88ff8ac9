"""A stand-in for an OpenAI-compatible service on loopback, whose replies and faults a test chooses."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, value, headers=(), missing=0):
        data = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {**dict(headers), "Content-Length": len(data)}.items():
            self.send_header(name, text)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(data[: len(data) - missing])

    def do_GET(self):
        self._send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        call = SimpleNamespace(body=body, text=text, key=self.headers["Authorization"], at=time.monotonic())
        with server.lock:
            call.number, server.open = len(server.calls), server.open + 1
            server.most_open = max(server.most_open, server.open)
            server.calls.append(call)
        fault, reply = server.fault(call), server.reply(call)
        with server.lock:
            server.open -= 1
        message = reply if isinstance(reply, dict) else {"content": reply}
        answer = {"choices": [{"index": 0, "message": message, "text": reply, "finish_reason": "stop"}]}
        if fault in (None, "cut"):
            self._send(200, answer, missing=9 if fault else 0)
        elif fault != "drop":
            status, headers, text = *fault, *(None, {}, f"No, {call.key}")[len(fault) :]
            self._send(status, {"error": {"message": text}}, headers)


@contextlib.contextmanager
def stand_in(reply, fault=lambda _: None, models=("remote",)):
    """Both functions take a call. A fault is "drop", "cut", or a status with any headers and message."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(reply=reply, fault=fault, models=models, calls=[], open=0, most_open=0)
        server.lock, server.url = threading.Lock(), f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
