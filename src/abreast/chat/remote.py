"""A model on an OpenAI-compatible server, for a chat."""

import contextlib
import re
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from typing import Any

from abreast.chat.model import ChatModel, Chunk, Ending, Messages, Reply
from abreast.core.errors import ConfigError, ContextOverflow, GenerationError, RequestError, did_you_mean, printable
from abreast.core.notices import notice
from abreast.options.names import full_name
from abreast.system.openai_server import OpenAiServer, ServerError

_TIMEOUT = 15.0
_OVERFLOW = re.compile(r"context.(length|size|window)|prompt is too long|maximum model length", re.IGNORECASE)
"""In the refusals of Abreast, vLLM, llama.cpp and OpenAI."""
_NOT_FOR_CHAT = re.compile("embed|rerank", re.IGNORECASE)
"""In a model's name, for a server that does not list tasks."""
_KEY_FIX = "Give it as --api-key, or set ABREAST_API_KEY."


class RemoteModel(ChatModel):
    def __init__(self, url: str, key: str | None, name: str | None) -> None:
        self._server, self._has_key = OpenAiServer(url, {"Authorization": f"Bearer {key}"} if key else {}), bool(key)
        card = _choose(self._cards(required=name is None), name, self._server.url)
        defaults, context = card.get("generation_defaults"), card.get("max_model_len")
        self.name, self._fields = f"{printable(card['id'])} at {self._server.url}", {"model": card["id"]}
        self.context = context if isinstance(context, int) else None
        self.min_tokens, self.max_tokens = 0, None
        self.defaults = defaults if isinstance(defaults, dict) else None
        """The model's own sampling parameters, which only Abreast's server lists."""

    def sample_with(self, options: Mapping[str, Any]) -> None:
        self._fields |= {name: value for name, value in options.items() if value is not None}
        self.min_tokens, self.max_tokens = options.get("min_tokens", 0), options.get("max_tokens")

    def _cards(self, required: bool) -> list[dict[str, Any]]:
        url = self._server.url
        try:
            cards = self._server.models(_TIMEOUT)
        except ServerError as error:
            if required or error.status != 404:
                raise ConfigError(self._explain(error, f"{url}/v1/models")) from None
            return []
        if required and not cards:
            raise ConfigError(f"{url}/v1/models lists no model. Check the URL, or name the model.")
        return cards

    def _explain(self, error: ServerError, where: str) -> str:
        url = self._server.url
        if error.status in (401, 403):  # the body may quote a part of the key
            fault = "refuses the key" if self._has_key else "wants a key"
            return f"{url} {fault} (HTTP {error.status}). {_KEY_FIX}"
        if not error.status:
            return f"{url} cannot be reached ({error}). Start it with `abreast serve`, or check the URL."
        return f"{where} answers with {error}.{' Check the URL.' if error.status in (404, 405) else ''}"

    def count(self, messages: Messages) -> int | None:
        """By /tokenize, which Abreast and vLLM have. If that fails, the request itself will say what is wrong."""
        with contextlib.suppress(ServerError, LookupError, TypeError, ValueError):
            body = {"model": self._fields["model"], "messages": messages}
            return int(self._server.call("/tokenize", body, _TIMEOUT)["count"])
        return None

    def reply(self, messages: Messages) -> Reply:
        body = {**self._fields, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        events, stream = self._server.events("/v1/chat/completions", body), _Stream(self.max_tokens)
        try:
            first = next(events, {})
        except ServerError as error:
            kind = ContextOverflow if _OVERFLOW.search(str(error)) else RequestError
            if not error.status and kind is RequestError:
                raise RequestError(f"{self._server.url} gave no reply ({error}). See whether it still runs.") from None
            raise kind(self._explain(error, self._server.url)) from None
        return Reply(self._chunks(first, events, stream), stream.ending)

    def _chunks(
        self, first: dict[str, Any], events: Generator[dict[str, Any], None, None], stream: "_Stream"
    ) -> Generator[Chunk, None, None]:
        with contextlib.closing(events):
            try:
                yield from stream.read(first)
                for event in events:
                    yield from stream.read(event)
            except (ServerError, LookupError, TypeError, AttributeError) as error:
                cause = error if isinstance(error, ServerError) else "a chunk is not in OpenAI's format"
                raise GenerationError(f"The reply from {self._server.url} failed: {cause}. See its log.") from None


@dataclass
class _Stream:
    max_tokens: int | None
    finish_reason: str | None = None
    chunks: int = 0
    """Stands in for the tokens, until the usage comes at the end."""
    usage: Mapping[str, Any] = field(default_factory=dict)

    def read(self, event: Mapping[str, Any]) -> list[Chunk]:
        self.usage = dict(event.get("usage") or self.usage)
        choice = (event.get("choices") or [{}])[0]
        delta, self.finish_reason = choice.get("delta") or {}, choice.get("finish_reason") or self.finish_reason
        both = (delta.get("reasoning") or delta.get("reasoning_content"), True), (delta.get("content"), False)
        found = [Chunk(str(text), is_reasoning) for text, is_reasoning in both if text]
        self.chunks += bool(found)
        return found

    def ending(self) -> Ending:
        tokens = self.usage.get("completion_tokens") or self.chunks
        limit = "--max-tokens" if tokens == self.max_tokens else "the end of the context, or the server's limit"
        cached = (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        cut_at = limit if self.finish_reason == "length" else None
        return Ending(bool(self.finish_reason), cut_at, tokens, self.usage.get("prompt_tokens", 0), cached)


def _choose(cards: list[dict[str, Any]], name: str | None, url: str) -> dict[str, Any]:
    """The model of that name, or else the first that chats."""
    able = [
        it for it in cards if it.get("task") == "generate" or not (it.get("task") or _NOT_FOR_CHAT.search(it["id"]))
    ]
    names = [printable(it["id"]) for it in able]
    listed = ", ".join(names[:10]) + (", and more" if names[10:] else "")
    if name is None and able:
        if len(able) > 1:
            notice(f"{url} serves {listed}. This chat is with {names[0]}; to choose, name one.")
        return able[0]
    if name is None:
        raise ConfigError(f"{url} serves no chat model, but only {printable(cards[0]['id'])}. Start it with one.")
    found = [it for it in cards if it["id"] == name]
    found += [it for it in cards if full_name(it["id"].removesuffix(":latest")) == full_name(name)]
    if found and found[0].get("task", "generate") == "generate":
        return found[0]
    if not cards:
        return {"id": name}
    raise ConfigError(f"{url} has no chat model of that name.{did_you_mean(name, names)} It has {listed or 'none'}.")
