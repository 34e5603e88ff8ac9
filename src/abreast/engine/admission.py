"""Turns a prompt and its parameters into a request. Whatever can be refused is refused here, before it is queued."""

import itertools
import random
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from abreast.api.beam_params import BeamSearchParams
from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import ContextOverflow, RequestError, brief
from abreast.core.sizes import ceil_div
from abreast.engine.beams import BeamRequest
from abreast.engine.chat import Chats
from abreast.engine.request import Choice, Request, reply_text
from abreast.engine.results import beam_bytes, request_bytes
from abreast.options.config import EngineConfig
from abreast.runner.model import Model
from abreast.runner.pooler import Task
from abreast.scheduler.sampling import Sampling
from abreast.scheduler.sequence import Sequence
from abreast.system.reservations import account
from abreast.text.chat.request import Chat
from abreast.text.chat.shape import ReplyShape
from abreast.text.chat.thinking import Budget
from abreast.text.grammar import Grammars
from abreast.text.guide import Guide
from abreast.text.tokenizer import Tokenizer

_SPELLING_BYTES = 256
_KEYS = ("prompt", "prompt_token_ids")
_FORMS = "a string, {'prompt': text} or {'prompt_token_ids': ids}"
_NO_TOKENIZER = "Text needs a tokenizer. Leave out skip_tokenizer_init, or work with token ids alone."


class Ready(NamedTuple):
    """A prompt that has passed every check."""

    text: str | None
    ids: "array[int]"
    params: SamplingParams
    shape: ReplyShape | None = None


class Admission:
    def __init__(self, config: EngineConfig, model: Model, context: int) -> None:
        self._model = model
        self._context = context
        self._max_logprobs, self._strict = config.max_logprobs, config.max_memory is not None
        self._eos, self._sampleable, self._vocabulary = model.eos, model.sampleable, model.program.vocabulary
        self._seeds = random.Random(config.seed)
        self._ids = itertools.count()
        self._grammars = None if model.tokenizer is None else Grammars(model.tokenizer, model.sampleable, model.eos)
        self._chats = model.tokenizer and self._grammars and Chats(model.tokenizer, self._grammars, model.eos)
        self._spelled: tuple[list[str], list[array[int]]] = [], []

    @property
    def tokenizer(self) -> Tokenizer:
        if self._model.tokenizer is None:
            raise RequestError(_NO_TOKENIZER)
        return self._model.tokenizer

    @property
    def chats(self) -> Chats:
        self.require("generate")
        if not self._chats:
            raise RequestError(_NO_TOKENIZER)
        return self._chats

    def next_id(self) -> str:
        return str(next(self._ids))

    def require(self, task: Task) -> None:
        if unfit := self._model.unfit_for(task):
            raise RequestError(unfit)

    def check_params(self, given: Any) -> SamplingParams:
        """A copy for this model, which the caller can no longer change."""
        self.require("generate")
        if not isinstance(given, SamplingParams):
            raise RequestError(f"sampling_params must be a SamplingParams, or a list of them, not {brief(given)}.")
        params = given.clone()
        for name in ("logit_bias", "allowed_token_ids"):
            _check_ids(name, getattr(params, name) or (), self._sampleable)
        _check_ids("stop_token_ids", params.stop_token_ids or (), self._vocabulary)
        for name in ("logprobs", "prompt_logprobs"):
            if (top := getattr(params, name)) is not None:
                top = self._sampleable if top == -1 else min(top, self._sampleable)
                if 0 <= self._max_logprobs < top:
                    raise RequestError(f"{name} asks for {top}, above max_logprobs={self._max_logprobs}. Raise that.")
                setattr(params, name, top)
        if self._grammars is None and (params.stop or params.bad_words or params.structured_outputs):
            raise RequestError(
                "stop, bad_words and structured_outputs need a tokenizer. Leave out skip_tokenizer_init."
            )
        if self._grammars and params.structured_outputs:
            self._grammars.compile(params.structured_outputs)
        return params

    def encode(self, text: str, params: SamplingParams, add_special_tokens: bool = True) -> list[int]:
        tail = self.tokenizer.tail(text, self._context)
        if len(tail) < len(text) and params.truncate_prompt_tokens is None:
            raise self._too_long(f"{len(text)} characters, more than {self._context} tokens")
        return self.tokenizer.encode(tail, add_special_tokens)

    def ready(self, prompt: Any, params: SamplingParams, beams: bool = False) -> Ready:
        """Of a prompt or a ``Chat``, with what ``check_params`` returned."""
        if not isinstance(prompt, Chat):
            if params.thinking_token_budget is not None:
                raise RequestError("thinking_token_budget needs a chat, whose template marks the reasoning. Use that.")
            return Ready(*self.prompt_ids(prompt, params), params)
        text, start = self.chats.prompt(prompt)
        given = {"prompt": text, "prompt_token_ids": self.encode(text, params, prompt.add_special_tokens)}
        return Ready(*self.prompt_ids(given, params), *self.chats.shape(prompt, text, start, params, beams))

    def prompt_ids(self, prompt: Any, params: SamplingParams) -> tuple[str | None, "array[int]"]:
        self.require("generate")
        text, ids = self._read(prompt)
        if ids is None and text is not None:
            ids = self.encode(text, params)
        if params.truncate_prompt_tokens is not None:
            ids = ids[-(self._context - 1 if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens) :]
        # A prompt that fills the context can still be scored.
        if len(ids) > self._context - (params.prompt_logprobs is None):
            raise self._too_long(f"{len(ids)} tokens", len(ids))
        if params.min_tokens > self._context - len(ids):
            raise RequestError(
                f"min_tokens is {params.min_tokens}, but the prompt leaves room for {self._context - len(ids)} of the "
                f"context's {self._context} tokens. Lower it, or raise max_model_len."
            )
        if len(ids) == 0:
            raise RequestError("The prompt is empty. Give at least one token.")
        return text, self.checked_ids("prompt_token_ids" if text is None else "The prompt", ids)

    def checked_ids(self, name: str, ids: Any) -> "array[int]":
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not all(isinstance(token, int | np.integer) and not isinstance(token, bool) for token in ids):
            raise RequestError(f"prompt_token_ids must be a list of whole numbers, not {brief(ids)}.")
        _check_ids(name, ids, self._vocabulary)
        return array("i", ids)

    def request(
        self, text: str | None, ids: "array[int]", params: SamplingParams, shape: ReplyShape | None = None
    ) -> Request:
        """Takes what ``ready`` returned."""
        account().reserve(request_bytes(len(ids), params, self._context, self._strict))
        room = self._context - len(ids)
        tokenizer = self._model.tokenizer
        pieces = tokenizer.pieces if tokenizer is not None and params.detokenize else None
        eos = frozenset() if params.ignore_eos else self._eos
        endings = eos.union(params.stop_token_ids or ())
        # An unseeded request draws its seed now, so that a preemption or a restart can replay it.
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        most = room if params.max_tokens is None else min(room, params.max_tokens)
        bad_words = self._spellings(params.bad_words or [])
        guides: list[Guide | None] = [None] * params.n
        thinking, frame = (shape.thinking, shape.frame) if shape else (None, None)
        if self._grammars and params.structured_outputs:
            guides = [*self._grammars.guides(params.structured_outputs, params.n, most, thinking, frame)]
            eos = self._eos
        choices = []
        for index, guide in enumerate(guides):
            constraint = guide or (Budget(thinking, ceil_div(self._sampleable, 32)) if thinking else None)
            sampling = Sampling(params, seed, index, endings, bad_words, self._sampleable, constraint) if most else None
            sequence = Sequence(ids, sampling, None if index else params.prompt_logprobs)
            sequence.draft_limit = len(ids) + most - 1
            choices.append(Choice(sequence, reply_text(pieces, params, shape) if pieces else None, guide))
        return Request(self.next_id(), text, params, most, eos, pieces, choices, shape=shape)

    def beam_request(self, ready: Ready, search: BeamSearchParams) -> Request:
        """Of its ``params``, only n, the length, the endings and what shapes the output count."""
        plain, ids, params = self.request(*ready), ready.ids, ready.params
        account().reserve(beam_bytes(len(ids), plain.max_tokens, search.beam_width, params.logprobs or 0))
        endings = len({*plain.eos, *(params.stop_token_ids or ())}) + bool(params.stop)
        # Each beam offers enough tokens that a full set of beams can go on, even if all that can end a reply do.
        top = min(self._sampleable, max(params.logprobs or 0, (1 + endings) * search.beam_width))
        greedy = SamplingParams(temperature=0, logprobs=top)
        sampling = Sampling(greedy, 0, 0, (), (), self._sampleable, owner_chooses=True)
        return BeamRequest(**vars(plain), search=search, root=Sequence(ids, sampling, params.prompt_logprobs))

    def _read(self, prompt: Any) -> tuple[str | None, Any]:
        if isinstance(prompt, str):
            return prompt, None
        if not isinstance(prompt, Mapping):
            prompt = {"prompt_token_ids": prompt} if is_token_list(prompt) else {"": prompt}
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        surplus = {key: value for key, value in prompt.items() if key not in _KEYS and value is not None}
        if "role" in surplus:
            raise RequestError("That is a chat message, not a prompt. Pass messages to chat().")
        if surplus.keys() & {"multi_modal_data", "prompt_embeds"}:
            raise RequestError("A prompt is text or token ids. There are no multimodal models: leave out the rest.")
        sized = ids is not None and hasattr(ids, "__len__") and not isinstance(ids, str | bytes | Mapping | set)
        if surplus or not (sized if ids is not None else text is not None) or not isinstance(text, str | None):
            raise RequestError(f"A prompt must be {_FORMS}, not {brief(surplus.get('', prompt))}.")
        return text, ids

    def _spellings(self, words: list[str]) -> list["array[int]"]:
        """Each word as it is tokenized at the start of a text, and after a space."""
        spelled = self._spelled  # the requests of a call usually share their words
        if words != spelled[0]:
            texts = [lead + (word.lstrip(" ") or word) for word in words for lead in ("", " ")]
            account().reserve(sum(_SPELLING_BYTES + 4 * len(text.encode(errors="replace")) for text in texts))
            found = sorted(array("i", self.tokenizer.encode(text, False)) for text in texts)
            spelled = self._spelled = words, [ids for ids, _ in itertools.groupby(found) if ids]
        return spelled[1]

    def _too_long(self, size: str, tokens: int | None = None) -> RequestError:
        grow = ", raise max_model_len" if self._context < self._model.program.context else ""
        return ContextOverflow(
            f"The prompt has {size}, and with its reply must fit in a context of {self._context} (max_model_len). "
            f"Shorten it{grow}, or set truncate_prompt_tokens.",
            self._context,
            tokens,
        )


def as_prompts(given: Any) -> list[Any]:
    """One prompt, or several."""
    lone = isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable) or is_token_list(given)
    return [given] if lone else list(given)


def is_token_list(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and hasattr(value[0], "__index__") and not getattr(value[0], "ndim", 0)
    return getattr(value, "ndim", None) == 1 and hasattr(next(iter(value), None), "__index__")


def _check_ids(name: str, ids: Iterable[int], count: int) -> None:
    for token in ids:
        if not 0 <= token < count:
            raise RequestError(
                f"{name} holds the token id {token}, outside the vocabulary. Use ids from 0 to {count - 1}, "
                "made by this model's own tokenizer."
            )
