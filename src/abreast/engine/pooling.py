"""Turns texts, or pairs of them, into requests that end in a vector. All are checked before any runs."""

import contextlib
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import ContextOverflow, RequestError, brief, did_you_mean
from abreast.core.sizes import format_size
from abreast.engine.admission import is_token_list
from abreast.engine.engine import Engine
from abreast.engine.request import Choice, Request
from abreast.options.kinds import INTEGER, whole
from abreast.runner.pooler import Pooler, Task
from abreast.scheduler.pooling import PooledSequence
from abreast.scheduler.scheduler import Scheduler, TokenRun
from abreast.system.reservations import account
from abreast.text.tokenizer import SpecialTokens, Tokenizer

_NO_SAMPLING = SamplingParams()
_REQUEST_BYTES, _TOKEN_BYTES, _FLOAT_BYTES = 4096, 48, 36
"""The last two are of a token and of a number in a call's output, where each is a Python object."""

# Qwen3-Reranker's prompt, from its model card (Apache-2.0, by the Qwen team).
_JUDGE_PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_JUDGE_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_JUDGE_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(eq=False)
class PoolingRequest(Request):
    pooler: Pooler = field(kw_only=True)
    dimensions: int | None = field(kw_only=True)

    def take(self, run: TokenRun, scheduler: Scheduler) -> None:
        assert run.records is not None
        self.pooled = self.pooler.finish(run.records, self.dimensions)
        self.end("stop", scheduler)


def prepare_embeddings(
    engine: Engine,
    inputs: Sequence[str | Sequence[int]],
    *,
    dimensions: int | None = None,
    truncate: int | None = None,
    prompt_name: str | None = None,
) -> list[Request]:
    """Token ids run as they are, with no prompt or special token added. ``truncate=-1`` is the model's limit."""
    maker = _Maker(engine, "embed", truncate, dimensions, len(inputs))
    files, texts = maker.pooler.files, []
    prompt = files.default_prompt if prompt_name is None else _named_prompt(maker.pooler, prompt_name)
    for index, given in enumerate(inputs):
        with maker.checking(index):
            if isinstance(given, str):
                texts.append(maker.head(prompt + given))
                account().reserve(0 if texts[-1] is given else sys.getsizeof(texts[-1]))
            elif not is_token_list(given):
                raise RequestError(f"An input must be a string or a list of token ids, not {brief(given)}.")
            elif prompt_name is not None:
                raise RequestError("prompt_name goes with text. Token ids must hold their prompt already.")

    special, encoded, skipped = SpecialTokens([], [], []), iter(list[list[int]]()), 0
    if tokenizer := engine.admission.tokenizer if texts else engine.model.tokenizer:
        special, encoded = tokenizer.special_tokens(pair=False), tokenizer.encode_each(texts)
        if prompt and not files.include_prompt:
            skipped = len(special.before) + len(tokenizer.encode(prompt, False))
    requests = []
    for index, given in enumerate(inputs):
        with maker.checking(index):
            if isinstance(given, str):
                requests.append(maker.request(maker.wrapped(next(encoded), special), pooled_from=skipped))
            else:
                requests.append(maker.request(maker.given_ids(given, special.after)))
    return maker.within_plan(requests)


def prepare_pairs(
    engine: Engine, pairs: Sequence[tuple[str, str]], *, truncate: int | None = None, instruction: str | None = None
) -> list[Request]:
    """Each is a query and a document. An encoder gets the ``instruction`` in front of the query."""
    maker = _Maker(engine, "rerank", truncate, None, len(pairs))
    if not isinstance(instruction, str | None):
        raise RequestError(f"instruction must be a string, not {brief(instruction)}.")
    for index, pair in enumerate(pairs):
        with maker.checking(index):
            if not (isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(it, str) for it in pair)):
                raise RequestError(f"A query and a document must be two strings, not {brief(pair)}.")
    instruction = maker.head(maker.pooler.files.default_prompt if instruction is None else instruction)
    make = _for_encoder if engine.model.program.is_encoder else _for_judge
    return maker.within_plan(list(make(maker, engine.admission.tokenizer, pairs, instruction)))


def _for_encoder(
    maker: "_Maker", tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]], instruction: str
) -> Iterator[Request]:
    special, queries, documents = tokenizer.special_tokens(pair=True), dict[str, "array[int]"](), []
    for index, (query, document) in enumerate(pairs):
        with maker.checking(index):
            if query not in queries:
                queries[query] = array("i", tokenizer.encode(maker.head(instruction + query), False))
                account().reserve(4 * len(queries[query]))
            documents.append(maker.head(document))
    for index, ((query, _), second) in enumerate(zip(pairs, tokenizer.encode_each(documents), strict=True)):
        with maker.checking(index):
            first = queries[query]
            kept = _longest_first(len(first), len(second), maker.room(len(first) + len(second), special.total))
            start = [*special.before, *first[: kept[0]], *special.between]
            segment = len(start) if special.second_type else None
            request = maker.request([*start, *second[: kept[1]], *special.after], first_segment=segment)
        yield request


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """What transformers keeps of two texts: all of the shorter if that is at most half, and else about half of each."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _for_judge(
    maker: "_Maker", tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]], instruction: str
) -> Iterator[Request]:
    """A pair that holds the prompt already, as vLLM's users write it, gets no second one."""
    special = SpecialTokens(tokenizer.encode(_JUDGE_PREFIX, False), [], tokenizer.encode(_JUDGE_SUFFIX, False))
    for index, (query, document) in enumerate(pairs):
        with maker.checking(index):
            if query.startswith(_JUDGE_PREFIX) and document.endswith(_JUDGE_SUFFIX):
                text = maker.head(query.removeprefix(_JUDGE_PREFIX)) + maker.head(document.removesuffix(_JUDGE_SUFFIX))
            else:
                task, query, document = instruction or _JUDGE_INSTRUCTION, maker.head(query), maker.head(document)
                text = f"<Instruct>: {task}\n<Query>: {query}\n<Document>: {document}"
            request = maker.request(maker.wrapped(tokenizer.encode(text, False), special))
        yield request


def _named_prompt(pooler: Pooler, name: Any) -> str:
    prompts = pooler.files.prompts
    if not isinstance(name, str) or name not in prompts:
        known = f"It has {', '.join(prompts)}.{did_you_mean(str(name)[:100], prompts)}" if prompts else "It has none."
        raise RequestError(f"The model has no prompt named {brief(name)}. {known} Or put your own before each text.")
    return prompts[name]


class _Maker:
    """Of the requests of one call."""

    def __init__(self, engine: Engine, task: Task, truncate: Any, dimensions: Any, count: int) -> None:
        engine.check_open()
        engine.admission.require(task)
        assert engine.model.pooler
        self._engine, self.pooler = engine, engine.model.pooler
        self._count, self._context = count, engine.plan.limits.context
        if dimensions is not None:
            dimensions = whole(1, self.pooler.size).check("dimensions", dimensions, RequestError)
        self._dimensions, self._truncates, self._limit = dimensions, truncate is not None, self._context
        if truncate is not None and (truncate := INTEGER.check("truncate_prompt_tokens", truncate, RequestError)) != -1:
            if not 1 <= truncate <= self._context:
                raise RequestError(
                    f"truncate_prompt_tokens must be from 1 to {self._context}, or -1 for the model's limit, not "
                    f"{brief(truncate)}."
                )
            self._limit = truncate
        account().reserve(count * (_REQUEST_BYTES + 4 * self.pooler.size))

    @contextlib.contextmanager
    def checking(self, index: int) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise (error.within(f"Input {index}") if self._count > 1 else error) from None

    def head(self, text: str) -> str:
        """As much of a text as could be kept."""
        head = self._engine.admission.tokenizer.head(text, self._limit)
        if len(head) < len(text) and not self._truncates:
            raise self._too_long(f"{len(text)} characters, more than {self._context} tokens")
        return head

    def room(self, tokens: int, special: int) -> int:
        """How many of these tokens may be kept, beside so many special ones."""
        if tokens + special > self._limit and not self._truncates:
            raise self._too_long(f"{tokens + special} tokens")
        if special + min(tokens, 1) > self._limit:
            raise RequestError(
                f"A limit of {self._limit} tokens leaves no room for text, since the model adds {special} of its own. "
                "Raise truncate_prompt_tokens or max_model_len."
            )
        return self._limit - special

    def wrapped(self, ids: list[int], special: SpecialTokens) -> list[int]:
        return special.before + ids[: self.room(len(ids), special.total)] + special.after

    def given_ids(self, ids: Any, after: list[int]) -> "array[int]":
        """If they end in the special tokens, truncation keeps those."""
        ending = after if list(ids[len(ids) - len(after) :]) == after else []
        kept = min(len(ids) - len(ending), self.room(len(ids) - len(ending), len(ending)))
        return self._engine.admission.checked_ids("The input", [*ids[:kept], *ending])

    def request(self, ids: Sequence[int], pooled_from: int = 0, first_segment: int | None = None) -> Request:
        if not ids:
            raise RequestError("The text is empty, and this model adds no token of its own. Give at least one token.")
        if max(ids) >= self._engine.model.program.vocabulary:  # the tokenizer has tokens that the model lacks
            self._engine.admission.checked_ids("The input", ids)
        account().reserve(4 * len(ids))
        sequence = PooledSequence(ids, None)
        sequence.pooled_from, sequence.first_segment = min(pooled_from, len(ids) - 1), first_segment
        fields = self._engine.admission.next_id(), None, _NO_SAMPLING, 0, (), None, [Choice(sequence, None)]
        return PoolingRequest(*fields, pooler=self.pooler, dimensions=self._dimensions)

    def within_plan(self, requests: list[Request]) -> list[Request]:
        each, tokens = _REQUEST_BYTES + _FLOAT_BYTES * self.pooler.size, sum(it.prompt_length for it in requests)
        if (size := len(requests) * each + tokens * _TOKEN_BYTES) > self._engine.plan.results:
            raise RequestError(
                f"The results of this call could take {format_size(size)}, and the memory plan leaves "
                f"{format_size(self._engine.plan.results)} for them. Send fewer inputs in a call."
            )
        return requests

    def _too_long(self, size: str) -> RequestError:
        grow = ", raise max_model_len" if self._context < self._engine.model.program.context else ""
        return ContextOverflow(
            f"The input has {size}, and the model's maximum context length is {self._context} tokens. Split or shorten "
            f"it{grow}, or set truncate_prompt_tokens=-1 to keep only its start.",
            self._context,
        )
