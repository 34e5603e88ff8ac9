"""Runs queries on an engine of this process."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import BackendError, RequestError
from abreast.engine import calls
from abreast.engine.chat import Chats
from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.engine.results import Footprint
from abreast.engine.scoring import ScoreRequest, score_request
from abreast.evaluate.queries import Failure, Generation, Key, Losses, Outcome, Prediction, Query, Reply
from abreast.text.chat.request import Chat
from abreast.text.chat.shape import ReplyShape

_QUEUE_FACTOR = 2
"""This many times ``max_num_seqs`` sequences are open at once for each replica."""


class EngineRunner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def run(self, queries: Iterable[tuple[Key, Query | Failure]]) -> Iterator[tuple[Key, Outcome]]:
        """Enough are open to fill every step, and few enough to fit in the memory plan."""
        engine = self._engine
        open_keys: dict[Request, tuple[Key, int]] = {}
        finished: deque[Request] = deque()
        sequences, used, limit = 0, 0, _QUEUE_FACTOR * engine.config.max_num_seqs * engine.config.data_parallel_size

        def take() -> tuple[Key, Outcome]:
            nonlocal sequences, used
            engine.wait(lambda: finished)
            request = finished.popleft()
            if request.error and engine.executor.fault:
                raise BackendError(f"{request.error} What was finished is kept: add --reuse to go on.")
            key, size = open_keys.pop(request)
            sequences, used = sequences - request.width, used - size
            return key, _outcome(request)

        for key, query in queries:
            if isinstance(request := self._request(query), Failure):
                yield key, request
                continue
            size = self._size(request)
            while open_keys and (sequences >= limit or used + size > engine.plan.results):
                yield take()
            request.on_finish = finished.append
            open_keys[request], sequences, used = (key, size), sequences + request.width, used + size
            engine.submit(request)
        while open_keys:
            yield take()

    def _request(self, query: Query | Failure) -> Request | Failure:
        try:
            if isinstance(query, Failure):
                return query
            if isinstance(query, Generation):
                return self._generation(query)
            if isinstance(query, Prediction):
                return calls.prepare(self._engine, [query.tokens], self._params_that_fit(query))[0][0]
            return score_request(self._engine, *query)
        except RequestError as error:
            return Failure(str(error))

    def _generation(self, query: Generation) -> Request:
        """The task has rendered the prompt, so only the way to read the reply comes from the engine."""
        admission = self._engine.admission
        params = admission.check_params(SamplingParams(**query.sampling))
        if query.rendered is None:
            return admission.request(*admission.ready(query.prompt, params))
        text, ids = admission.prompt_ids(query.prompt, params)
        return admission.request(text, ids, *_shaped(admission.chats, query.rendered, params))

    def _params_that_fit(self, query: Prediction) -> SamplingParams:
        """Asks for fewer of the likeliest tokens where the memory plan has no room for them all."""
        params, length = SamplingParams(max_tokens=0, prompt_logprobs=query.top), len(query.tokens)
        while (top := params.prompt_logprobs or 0) > 1:
            if Footprint.of(length, params, length).compact <= self._engine.plan.results:
                break
            params.prompt_logprobs = top // 2
        return params

    def _size(self, request: Request) -> int:
        if isinstance(request, ScoreRequest):
            return request.footprint.compact
        return Footprint.of(request.prompt_length, request.params, self._engine.plan.limits.context).compact


def _shaped(chats: Chats, prompt: str, params: SamplingParams) -> tuple[SamplingParams, ReplyShape]:
    """So that the reply has ``<think>`` in place of the model's own markup."""
    form = chats.style(chat := Chat(())).form
    opened = form.reasoning is not None and prompt.rstrip().endswith(form.reasoning.opener)
    params, shape = chats.shape(chat, prompt, "reasoning" if opened else "reply", params)
    return params, replace(shape, as_think_block=not shape.form.is_plain)


def _outcome(request: Request) -> Outcome:
    if request.error:
        return Failure(request.error)
    if isinstance(request, ScoreRequest):
        scores = request.scores()
        return Losses([-score.logprob for score in scores], [len(score.logprobs) for score in scores])
    if request.params.max_tokens == 0:
        places = request.first.scores[1:]
        return Losses([-math.fsum(places["logprob"].tolist())], [len(places)], places)
    (reply,) = request.output().outputs
    return Reply(reply.text, reply.finish_reason == "length")
