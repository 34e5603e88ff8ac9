"""``/v1/completions``"""

import codecs
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from abreast.core.errors import RequestError
from abreast.engine.admission import is_token_list
from abreast.engine.cursor import Delta
from abreast.engine.request import Request
from abreast.server import logprobs, sampling
from abreast.server.errors import ApiError
from abreast.server.protocol import CompletionBody, Json
from abreast.server.replies import ChoiceFormatter, Job
from abreast.server.service import Service
from abreast.server.settings import MAX_SEQUENCES

_DEFAULT_TOKENS = 16


async def prepare(service: Service, body: CompletionBody) -> Job:
    (model, adapter), constraint = service.check(body), sampling.constraint(body)
    prompts = [body.prompt] if isinstance(body.prompt, str) or is_token_list(body.prompt) else body.prompt
    if not prompts or not all(isinstance(prompt, str | list) for prompt in prompts):
        raise ApiError("prompt must be a string, a list of token ids, or a list of those, and not empty.", "prompt")
    if len(prompts) * (body.best_of or body.n or 1) > MAX_SEQUENCES:
        raise ApiError(f"The prompts times n may come to {MAX_SEQUENCES} at most. Send several requests.", "prompt")

    def work() -> Job:
        admission, scores = service.engine.admission, body.prompt_logprobs
        if body.echo and (body.logprobs is not None or body.max_tokens == 0):
            scores = max(body.logprobs or 0, scores or 0)
        max_tokens = None if "max_tokens" in body.model_fields_set else _DEFAULT_TOKENS
        more = {"logprobs": body.logprobs, "structured_outputs": constraint and constraint[1]}
        params = service.sampling_params(body, max_tokens, prompt_logprobs=scores, **more)
        search = sampling.beam_search(body, params, service.config)
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                given: Any = {"prompt_token_ids": prompt}
                if isinstance(prompt, str):
                    ids = admission.encode(prompt, params, body.add_special_tokens is not False)
                    given = {"prompt": prompt, "prompt_token_ids": ids}
                ready = admission.ready(given, params)
            except RequestError as error:
                raise (error.within(f"Prompt {index}") if len(prompts) > 1 else error) from None
            requests.append(admission.beam_request(ready, search) if search else admission.request(*ready))
        formatters: list[ChoiceFormatter] = []
        for request in requests:
            request.use_adapter(adapter)
            echo = _echo(service, request, body) if body.echo else ("", [])
            for choice in request.choices:
                formatters.append(_Formatter(len(formatters), request, choice, body, *echo))
        return Job("text_completion", model, body, requests, formatters)

    return await service.prepare(work, "prompt", sampling.field_names(body, constraint))


class _TextOffsets:
    """The character at which each token begins. Tokens that make up one character all get its offset."""

    def __init__(self, request: Request, start: int) -> None:
        self._pieces, self._skips, self._reached = request.pieces, request.params.skip_special_tokens, start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, tokens: Iterable[int], last: bool = False) -> tuple[str, list[int]]:
        texts, offsets = [], []
        for token in tokens:
            offsets.append(self._reached)
            if self._pieces and not (self._skips and token in self._pieces.silent):
                texts.append(self._decoder.decode(self._pieces[token]))
                self._reached += len(texts[-1])
        return "".join(texts) + self._decoder.decode(b"", last), offsets


def _echo(service: Service, request: Request, body: CompletionBody) -> tuple[str, list[int]]:
    """The prompt as it was written, and where its tokens begin."""
    ids = request.first.tokens
    if request.prompt is None or body.truncate_prompt_tokens is not None:
        return _TextOffsets(request, 0).add(ids, last=True)
    offsets = service.engine.admission.tokenizer.starts(request.prompt, body.add_special_tokens is not False)
    return request.prompt, ([0] * len(ids) + offsets)[-len(ids) :]  # BOS may have been added or dropped


@dataclass
class _Formatter(ChoiceFormatter):
    body: CompletionBody
    echo: str
    echo_offsets: list[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._offsets, self._first = _TextOffsets(self.request, len(self.echo)), True

    def format(self, update: Delta) -> Json | None:
        first, self._first, body, request = self._first, False, self.body, self.request
        entry = self._entry(update, text=self.echo + update.text if first else update.text, logprobs=None)
        if update.records is not None:
            top = request.params.logprobs or 0
            own = logprobs.for_completion(update.records, top, self._name_of)
            own["text_offset"] = self._offsets.add(update.tokens)[1]
            if first and body.echo:
                blank: Json = {"tokens": [self._name_of(request.first.tokens[0])], "text_offset": self.echo_offsets[:1]}
                before = logprobs.for_completion(request.first.scores[1:], top, self._name_of)
                before["text_offset"] = self.echo_offsets[1:]
                own = {name: itertools.chain(blank.get(name, [None]), before[name], own[name]) for name in own}
            entry["logprobs"] = own
        if first:
            return entry | self.prompt_fields()
        return entry if entry["text"] or update.finish_reason or entry["logprobs"] or body.return_token_ids else None
