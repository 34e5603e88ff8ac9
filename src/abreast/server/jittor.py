"""``POST /``, as JittorLLMs' api.py answers it."""

import contextlib
import time
from typing import Any

from abreast.engine import calls
from abreast.engine.request import Request
from abreast.scheduler.sequence import Flow
from abreast.server.errors import ApiError
from abreast.server.protocol import JittorBody
from abreast.server.replies import finish
from abreast.server.service import Service
from abreast.text.chat.request import Chat
from abreast.text.messages import alternating


async def reply(service: Service, body: JittorBody, cleanup: contextlib.ExitStack) -> dict[str, Any]:
    _, adapter = service.check(body)
    history = body.history or []
    messages = alternating([*(text for pair in history for text in pair), body.prompt])

    def work() -> Request:
        params = service.sampling_params(body, n=1)
        chat = Chat(messages, variables=service.config.default_chat_template_kwargs or {})
        (request,), _ = calls.prepare(service.engine, [chat], params)
        if body.max_length is not None:  # it counts the prompt too
            if body.max_length <= request.prompt_length:
                raise ApiError(f"The prompt alone has {request.prompt_length} tokens. Raise max_length.", "max_length")
            request.max_tokens = min(request.max_tokens, body.max_length - request.prompt_length)
        request.use_adapter(adapter)
        return request

    request = await service.prepare(work, "prompt")
    await finish([request], await service.load_and_start([request], cleanup, Flow()))
    text = request.output(compact=True).outputs[0].text
    now = time.strftime("%Y-%m-%d %H:%M:%S")
    return {"response": text, "history": [*history, (body.prompt, text)], "status": 200, "time": now}
