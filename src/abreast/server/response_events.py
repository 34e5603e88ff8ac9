"""From a reply's events to the items of a response, and to the events of its stream."""

import itertools
import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

from abreast.server.errors import ApiError
from abreast.server.events import Reply, named_event
from abreast.server.protocol import Json
from abreast.server.response_tools import Tools
from abreast.text.chat.events import Event

_STREAMS = {"message": "output_text", "reasoning": "reasoning_text", "function_call": "function_call_arguments"}
_STREAMS["custom_tool_call"] = "custom_tool_call_input"
_ITEMS = {"text": ("message", "msg"), "reasoning": ("reasoning", "rs"), "call": ("function_call", "fc")}


class ResponseWriter:
    def __init__(self, reply: Reply, head: Json, tools: Tools, keep: Callable[[Json], object]) -> None:
        """``keep`` gets the finished response, before the client does."""
        self._reply, self._head, self._tools, self._keep = reply, head, tools, keep
        self._output: list[Json] = []
        self._item: Json | None = None
        self._texts: list[str] = []
        self._numbers = itertools.count()

    async def whole(self) -> Json:
        for event in await self._reply.whole():
            list(self._follow(event))
        return dict(list(self._end())[-1]["response"])

    async def stream(self) -> AsyncIterator[bytes]:
        empty = self._response("in_progress")
        yield self._encoded({"type": f"response.{it}", "response": empty} for it in ("created", "in_progress"))
        try:
            async for events in self._reply.events():
                yield self._encoded(it for event in events for it in self._follow(event)) if events else b": ping\n\n"
            yield self._encoded(self._end())
        except ApiError as error:
            fault = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": str(error)}
            yield self._encoded([{"type": "response.failed", "response": self._response("failed") | {"error": fault}}])

    def _encoded(self, events: Iterable[Json]) -> bytes:
        return b"".join(named_event(it | {"sequence_number": next(self._numbers)}) for it in events)

    def _response(self, status: str) -> Json:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        state = {"status": status, "error": None, "incomplete_details": details, "output": list(self._output)}
        return self._head | state | {"usage": None if status == "in_progress" else self._usage()}

    def _usage(self) -> Json:
        request = self._reply.request
        return {
            "input_tokens": request.prompt_length,
            "input_tokens_details": {"cached_tokens": request.first.cached or 0, "cache_write_tokens": 0},
            "output_tokens": request.generated,
            "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
            "total_tokens": request.prompt_length + request.generated,
        }

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "output_index": len(self._output), **fields}

    def _about_text(self, item: Json, stage: str, **fields: object) -> Json:
        more: Json = {} if "call_id" in item else {"content_index": 0}
        more |= {"logprobs": []} if item["type"] == "message" else {}
        return self._event(f"{_STREAMS[item['type']]}.{stage}", item_id=item["id"], **more, **fields)

    def _about_part(self, item: Json, stage: str, text: str) -> Json:
        more: Json = {"annotations": [], "logprobs": []} if item["type"] == "message" else {}
        part = {"type": _STREAMS[item["type"]], "text": text, **more}
        return self._event(f"content_part.{stage}", item_id=item["id"], content_index=0, part=part)

    def _follow(self, event: Event) -> Iterator[Json]:
        kind, text = event
        if kind == "called":
            yield from self._close("completed")
        elif kind == "call" or (kind in _ITEMS and _ITEMS[kind][0] != (self._item or {}).get("type")):
            yield from self._close("incomplete" if "call_id" in (self._item or {}) else "completed")
            yield from self._open(event)
        if self._item and text and kind != "call":
            self._texts.append(text)
            if self._item["type"] != "custom_tool_call":
                yield self._about_text(self._item, "delta", delta=text)

    def _open(self, event: Event) -> Iterator[Json]:
        """An item's id holds that of its response, by which a later request can refer to it."""
        kind, prefix = _ITEMS[event.kind]
        own = f"{prefix}_{self._head['id'].partition('_')[2]}{len(self._output):04x}"
        item: Json = {"id": own, "type": kind, "status": "in_progress"}
        if kind == "function_call":
            item |= {"call_id": self._reply.shape.new_id(), **self._tools.item(event.text)}
            item["arguments" if item["type"] == kind else "input"] = ""
        else:
            item |= {"content": [], "role": "assistant"} if kind == "message" else {"content": [], "summary": []}
        self._item, self._texts = item, []
        yield self._event("output_item.added", item=item)
        if kind != "function_call":
            yield self._about_part(item, "added", "")

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._item) is None:
            return
        text = "".join(self._texts)
        if item["type"] == "function_call":
            yield self._about_text(item, "done", arguments=text, name=item["name"])
            item = item | {"arguments": text, "status": status}
        elif item["type"] == "custom_tool_call":
            text = str(json.loads(text).get("input", "")) if status == "completed" else ""
            yield from (self._about_text(item, "delta", delta=text), self._about_text(item, "done", input=text))
            item = item | {"input": text, "status": status}
        else:
            yield self._about_text(item, "done", text=text)
            yield (done := self._about_part(item, "done", text))
            item = item | {"content": [done["part"]], "status": status}
        yield self._event("output_item.done", item=item)
        self._item = None
        self._output.append(item)

    def _end(self) -> Iterator[Json]:
        status = "incomplete" if self._reply.finish_reason == "length" else "completed"
        if not (self._item or self._output):
            yield from self._open(Event("text"))
        yield from self._close("incomplete" if "call_id" in (self._item or {}) else status)
        self._keep(response := self._response(status))
        yield {"type": f"response.{status}", "response": response}
