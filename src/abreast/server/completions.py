"""``/v1/completions``"""

import codecs
from collections.abc import Iterable
from typing import Any

from abreast.core.errors import RequestError
from abreast.engine.admission import is_token_list
from abreast.engine.cursor import Delta
from abreast.engine.request import Choice, Request
from abreast.server import logprobs, sampling
from abreast.server.errors import ApiError
from abreast.server.protocol import CompletionBody
from abreast.server.replies import Job, Json, Speaker
from abreast.server.service import Service
from abreast.server.settings import MOST_SEQUENCES

_DEFAULT_TOKENS = 16


async def prepare(service: Service, body: CompletionBody) -> Job:
    model, constraint = service.check(body), sampling.constraint(body)
    prompts = [body.prompt] if isinstance(body.prompt, str) or is_token_list(body.prompt) else body.prompt
    if not prompts or not all(isinstance(prompt, str | list) for prompt in prompts):
        raise ApiError("prompt must be a string, a list of token ids, or a list of those, and not empty.", "prompt")
    if len(prompts) * (body.best_of or body.n or 1) > MOST_SEQUENCES:
        raise ApiError(f"The prompts times n may come to {MOST_SEQUENCES} at most. Send several requests.", "prompt")

    def work() -> Job:
        admission, scores = service.engine.admission, body.prompt_logprobs
        if body.echo and (body.logprobs is not None or body.max_tokens == 0):
            scores = max(body.logprobs or 0, scores or 0)
        defaults = service.defaults(None if "max_tokens" in body.model_fields_set else _DEFAULT_TOKENS)
        more: Json = {"logprobs": body.logprobs, "prompt_logprobs": scores, **sampling.length(body)}
        more["structured_outputs"] = constraint and constraint[1]
        params = admission.check_params(sampling.sampling_params(body, defaults, service.config, **more))
        search = sampling.beam_search(body, params, service.config)
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                given: Any = {"prompt_token_ids": prompt}
                if isinstance(prompt, str):
                    ids = admission.encode(prompt, params, body.add_special_tokens is not False)
                    given = {"prompt": prompt, "prompt_token_ids": ids}
                ready = admission.prompt_ids(given, params)
            except RequestError as error:
                raise (RequestError(f"Prompt {index}: {error}") if len(prompts) > 1 else error) from None
            requests.append(
                admission.beam_request(*ready, params, search) if search else admission.request(*ready, params)
            )
        speakers: list[Speaker] = []
        for request in requests:
            echo = _echo(service, request, body) if body.echo else ("", [])
            speakers += [_Speaker(len(speakers) + n, request, it, body, *echo) for n, it in enumerate(request.choices)]
        return Job("text_completion", model, body, requests, speakers)

    return await service.prepare(work, "prompt", sampling.spellings(body, constraint))


class _Places:
    """Where each token begins in the text of a run of tokens. The parts of one character all begin where it does."""

    def __init__(self, request: Request, start: int) -> None:
        self._pieces, self._skips, self._reached = request.pieces, request.params.skip_special_tokens, start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, tokens: Iterable[int], last: bool = False) -> tuple[str, list[int]]:
        texts, places = [], []
        for token in tokens:
            places.append(self._reached)
            if self._pieces and not (self._skips and token in self._pieces.silent):
                texts.append(self._decoder.decode(self._pieces[token]))
                self._reached += len(texts[-1])
        return "".join(texts) + self._decoder.decode(b"", last), places


def _echo(service: Service, request: Request, body: CompletionBody) -> tuple[str, list[int]]:
    """The prompt as it was written, and where its tokens begin."""
    ids = request.first.tokens
    if request.prompt is None or body.truncate_prompt_tokens is not None:
        return _Places(request, 0).add(ids, last=True)
    places = service.engine.admission.tokenizer.starts(request.prompt, body.add_special_tokens is not False)
    return request.prompt, ([0] * len(ids) + places)[-len(ids) :]  # BOS may have been added or dropped


class _Speaker(Speaker):
    body: CompletionBody

    def __init__(
        self, index: int, request: Request, choice: Choice, body: CompletionBody, echo: str, places: list[int]
    ) -> None:
        super().__init__(index, request, choice, body)
        self._echo, self._echo_places, self._first = echo, places, True
        self._places, self._spell = (
            _Places(request, len(echo)),
            logprobs.Spelling(request, body.return_tokens_as_token_ids),
        )

    def say(self, news: Delta) -> Json | None:
        first, self._first, body, request = self._first, False, self.body, self.request
        entry = self._entry(news, text=self._echo * first + news.text, logprobs=None)
        if news.records is not None:
            top = request.params.logprobs or 0
            own = logprobs.for_completion(news.records, top, self._spell)
            own["text_offset"] = self._places.add(news.tokens)[1]
            if first and body.echo:
                before = logprobs.for_completion(request.first.scores, top, self._spell)
                before["tokens"][0] = self._spell(request.first.tokens[0])
                before["token_logprobs"][0] = before["top_logprobs"][0] = None
                own = {name: (before | {"text_offset": self._echo_places})[name] + own[name] for name in own}
            entry["logprobs"] = own
        if first and body.prompt_logprobs is not None:
            entry["prompt_logprobs"] = logprobs.of_prompt(request)
        if first and body.return_token_ids:
            entry["prompt_token_ids"] = request.first.tokens[: request.prompt_length].tolist()
        return (
            entry
            if entry["text"] or news.finish_reason or entry["logprobs"] or body.return_token_ids or first
            else None
        )
