"""Answers the lines of ``abreast run-batch`` by calling the server's ASGI app, in this process and with no socket."""

import asyncio
import json
from collections.abc import Sequence

from starlette.types import Message

from abreast.batch.lines import Json, Line, Result
from abreast.batch.openai_format import result_of
from abreast.batch.run import stop_unless_repeatable
from abreast.core.errors import brief
from abreast.engine.async_llm import AsyncLLM
from abreast.server.errors import ApiError
from abreast.server.guard import Guard
from abreast.server.routes import build_app
from abreast.server.service import Service
from abreast.server.settings import ServerConfig

_URLS = ("/v1/chat/completions", "/v1/completions")
_RETRY_SECONDS = 0.05


class Routes:
    def __init__(self, llm: AsyncLLM, config: ServerConfig, names: Sequence[str], cached_tokens: bool) -> None:
        self.service, self._cached_tokens = Service(llm, config, names), cached_tokens
        self._app = Guard(build_app(self.service), config)
        self._open, self._answered = 0, asyncio.Condition()

    async def __call__(self, line: Line, seed: int, name: str) -> Result:
        url, body = "/v1/" + line.fields["url"].removeprefix("/v1").strip("/"), line.fields["body"]  # Azure's lack /v1
        if url in _URLS:
            own_seed = {} if body.get("seed") not in (None, -1) else {"seed": seed}
            status, reply = await self._post_when_there_is_room(url, body | own_seed | {"stream": False})
        else:
            message = f"There is no route {brief(line.fields['url'])} in a batch. Use {' or '.join(_URLS)}."
            status, reply = 404, ApiError(message, "url", 404).body()
        if status >= 500:
            stop_unless_repeatable(reply["error"]["message"])
        if status == 404 and reply["error"]["code"] == "model_not_found":
            reply["error"]["message"] += " Or give that name as --served-model-name."
        return result_of(line, name, status, reply, self._cached_tokens)

    async def _post_when_there_is_room(self, url: str, body: Json) -> tuple[int, Json]:
        """A 429 is no result. Each reply lets two such lines try again, so that the queue can fill up."""
        while True:
            self._open += 1
            status, data = await self._post(url, json.dumps(body).encode())
            self._open -= 1
            async with self._answered:
                if status != 429:
                    self._answered.notify(2)
                    return status, json.loads(data)
                await (self._answered.wait() if self._open else asyncio.sleep(_RETRY_SECONDS))

    async def _post(self, url: str, data: bytes) -> tuple[int, bytearray]:
        status, reply = 0, bytearray()
        inbox: asyncio.Queue[Message] = asyncio.Queue()  # after the body it stays empty: this client never hangs up
        inbox.put_nowait({"type": "http.request", "body": data})

        async def send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            reply.extend(message.get("body", b""))

        headers = [(b"content-length", b"%d" % len(data))]
        scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": headers}
        await self._app(scope, inbox.get, send)
        return status, reply
