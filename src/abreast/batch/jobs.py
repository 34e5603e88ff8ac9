"""Makes the server's jobs without HTTP, and without the ids and seeds that it would draw at random."""

from typing import Any

from abreast.batch.lines import Json, digest
from abreast.server import chat, completions
from abreast.server.protocol import ChatBody, CompletionBody
from abreast.server.replies import Job
from abreast.server.service import Service

Body = ChatBody | CompletionBody


async def prepare(service: Service, body: Body, seed: int) -> Job:
    body.stream = False
    if body.seed in (None, -1):
        body.seed = seed
    return await (chat.prepare(service, body) if isinstance(body, ChatBody) else completions.prepare(service, body))


def with_stable_call_ids(choice: Any, name: str) -> Json:
    for place, call in enumerate(choice.get("message", {}).get("tool_calls", ())):
        call["id"] = f"call_{digest([name, choice['index'], place])}"
    return dict(choice)
