"""A model that runs in this process, for a chat."""

import contextlib
from collections.abc import Generator

from abreast.api.sampling_params import SamplingParams
from abreast.chat.model import ChatModel, Chunk, Ending, Messages, Reply
from abreast.engine import calls
from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.text.chat.request import Chat


class LocalModel(ChatModel):
    def __init__(self, engine: Engine, params: SamplingParams) -> None:
        self._engine, self._params = engine, engine.admission.check_params(params)
        self.name, self.context = engine.config.model, engine.plan.limits.context
        self.min_tokens, self.max_tokens = self._params.min_tokens, self._params.max_tokens

    def count(self, messages: Messages) -> int:
        return self._request(messages).prompt_length

    def reply(self, messages: Messages) -> Reply:
        request = self._request(messages)
        return Reply(self._chunks(request), lambda: _ending(request))

    def _request(self, messages: Messages) -> Request:
        return calls.prepare(self._engine, [Chat(messages)], self._params)[0][0]

    def _chunks(self, request: Request) -> Generator[Chunk, None, None]:
        with contextlib.closing(calls.stream(self._engine, request)) as stream:
            yield from map(Chunk, stream)


def _ending(request: Request) -> Ending:
    choice = request.choices[0]
    limit = "--max-tokens" if request.max_tokens == request.params.max_tokens else "the end of the context"
    cut_at = limit if choice.finish_reason == "length" else None
    return Ending(bool(choice.finish_reason), cut_at, request.generated, request.prompt_length, choice.sequence.cached)
