"""Real servers on loopback: in a thread, where a test can reach into the engine, or as the command."""

import contextlib
import gc
import http.client
import json
import re
import subprocess
import sys
import threading
import time
import types
from unittest import mock

from abreast import AsyncLLM
from abreast.options.config import EngineConfig
from abreast.server.budget import Budget
from abreast.server.listeners import bind
from abreast.server.models import Models, start_models
from abreast.server.run import web_server
from abreast.server.served import served_models
from abreast.server.service import Service
from abreast.server.settings import MAX_LOGPROBS, ServerConfig

from support.engines import audit
from support.processes import COMMAND
from support.ranks import eventually

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
_QUIET = {"port": 0, "uvicorn_log_level": "warning", "disable_log_stats": True, "drain_seconds": 1}


def strict_json(text):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, headers=None):
        """The open connection. Without a body it is a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def json(self, path, **body):
        response = self.call(path, body)
        assert response.status == 200, response.text
        return strict_json(response.text)

    def events(self, path, **body):
        response = self.call(path, body | {"stream": True})
        *events, done, nothing = response.text.split("\n\n")
        assert (response.status, done, nothing) == (200, "data: [DONE]", ""), response.text
        return [strict_json(event.removeprefix("data: ")) for event in events]

    def error(self, path, body, status=400, headers=None):
        response = self.call(path, body, headers)
        assert response.status == status, response.text
        error = strict_json(response.text)["error"]
        assert error.keys() == {"message", "type", "param", "code"} and "\n" not in error["message"]
        return error

    def metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}(?:{{.*}})? (\S+)$", self.call("/metrics").text, re.M)))

    def openai(self, kind="OpenAI", key="none"):
        import openai

        return getattr(openai, kind)(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    def ollama(self, **options):
        import ollama

        return ollama.Client(self.url, **options)


@contextlib.contextmanager
def serving(folder, engine=None, middleware=(), budget=None, **options):
    """Yields a Client whose ``llm`` and ``budget`` are the server's. The model's name is "tiny"."""
    config = ServerConfig(**_QUIET | options)
    llm = AsyncLLM(folder, **{"device": "cpu", "max_logprobs": MAX_LOGPROBS} | (engine or {}))
    service = Service(llm, config, config.served_model_name or ["tiny"])
    service.budget = Budget(budget, None) if budget else service.budget
    with contextlib.closing(llm), _listening(Models([service]), middleware, freeze=budget) as client:
        yield client


@contextlib.contextmanager
def serving_several(folders, engine=None, **options):
    """``folders`` has each model by its name. The Client's ``models`` are the server's."""
    (name, first), *others = folders.items()
    config = ServerConfig(**_QUIET | options, served_model_name=[name])
    others = [json.dumps({"model": str(folder), "served_model_name": name}) for name, folder in others]
    served = served_models(EngineConfig(first, device="cpu", **engine or {}), config, others)
    with contextlib.ExitStack() as stack, _listening(start_models(served, stack)) as client:
        yield client


@contextlib.contextmanager
def _listening(models, middleware=(), freeze=False):
    server = web_server(models, middleware)
    with bind(models.first.config) as listener:
        listener.listen(1024)
        client, thread = Client(listener.getsockname()[1]), threading.Thread(target=server.run, args=([listener],))
        client.llm, client.budget, client.models = models.first.llm, models.first.budget, models
        if freeze:  # as the command does, since a small budget collects garbage often
            gc.freeze()
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()
            gc.unfreeze()


@contextlib.contextmanager
def command(log, *arguments, **options):
    """Yields a Client whose ``process`` is `abreast serve`, with its output in the file ``log``."""
    with log.open("wb") as file:
        flags = [*map(str, arguments), "--port", "0", "--device", "cpu"]
        process = subprocess.Popen([*COMMAND, "serve", *flags], stdout=file, stderr=file, **options)
    try:
        found = eventually(
            lambda: re.search(r"serving at \S+:(\d+)", log.read_text()) or process.poll() is not None, 120
        )
        assert process.poll() is None, log.read_text()
        client = Client(int(found[1]))
        client.process = process
        yield client
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def adjustable_clock():
    """Yields a function that moves ``time.monotonic`` ahead for Abreast's modules alone, and not for the event loop."""
    skipped = []
    clock = types.SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() + sum(skipped)})
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("abreast.") and vars(module).get("time") is time:
                stack.enter_context(mock.patch.object(module, "time", clock))
        yield skipped.append


def assert_released(server):
    engine = server.llm._engine
    eventually(lambda: not engine.busy and server.metric("num_requests_running") == 0)
    audit(engine.scheduler)
    assert engine.scheduler.state.usage == 0 and server.metric("num_requests_waiting") == 0
