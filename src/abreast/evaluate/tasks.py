"""A task is one model on one dataset. It knows each item's prompt, fitted to the context, before the model loads."""

import hashlib
import json
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import ConfigError, RequestError
from abreast.core.notices import notice
from abreast.evaluate import prompt_formats
from abreast.evaluate.data import Dataset, Item, Subject
from abreast.evaluate.definition import BY_LIKELIHOOD, BY_REPLY, PLACEHOLDER
from abreast.evaluate.model_specs import ModelSpec
from abreast.evaluate.tables import column_name
from abreast.runner.model import Model
from abreast.text.grammar import Grammars

_DEFAULT_REPLY = 256
_JOIN_SLACK = 8
"""An upper bound on the tokens that joining two texts can add."""


class Job(NamedTuple):
    """One item to run. It does not store its prompt: a large dataset's would not fit in the memory plan."""

    subject: Subject
    number: int
    tokens: int
    """An upper bound on the prompt and the reply together."""
    shots: int = 0
    kept: int | None = None
    """How many characters of the question are kept, if it had to be cut."""

    @property
    def key(self) -> tuple[str, int]:
        return self.subject.name, self.number

    @property
    def item(self) -> Item:
        return self.subject.items[self.number]


class Prompt(NamedTuple):
    text: str
    endings: list[str]
    """One for each option, where their likelihoods are compared."""


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def fill(template: str, fields: Mapping[str, str]) -> str:
    """In one pass, so that braces in a question stay as they are."""
    return PLACEHOLDER.sub(lambda found: fields.get(column_name(found[1]), ""), template)


class Task:
    def __init__(self, spec: ModelSpec, model: Model, data: Dataset, limit: int | None) -> None:
        assert model.tokenizer is not None
        self.spec, self.data, self.definition, self._tokenizer = spec, data, data.definition, model.tokenizer
        self.replies = self.definition.scoring in BY_REPLY
        self.chat = self.replies and self._uses_chat()
        context = min(model.program.context, spec.config.max_model_len or model.program.context)
        wanted = spec.max_tokens or self.definition.max_tokens or spec.default_max_tokens or _DEFAULT_REPLY
        self._context, self._reply = context, wanted if self.replies else 0
        self._room = min(context - min(self._reply, context // 2), spec.max_seq_len or context)
        self.sampling = self._sampling(model) if self.replies else {}
        self.window_size = min(self.definition.window, self._room)
        if self.definition.scoring == "perplexity":
            self._texts = {subject.name: self._text(subject) for subject in data.subjects}
            windows = {subject.name: list(self._windows(subject)) for subject in data.subjects}
            self.sizes = {name: len(each) for name, each in windows.items()}
            self.jobs = [job for each in windows.values() for job in each[:limit]]
        else:
            self.sizes = {subject.name: len(subject.items) for subject in data.subjects}
            self.jobs = [self._fit(it, number) for it in data.subjects for number in range(len(it.items[:limit]))]
        if cut := sum(map(self.is_cut, self.jobs)):
            notice(
                f"{cut} of the {len(self.jobs)} prompts of {data.asked} are over {self._room} tokens for "
                f"{spec.name}, and lose shots or the middle of their question."
            )

    def _uses_chat(self) -> bool:
        spec, fault = self.spec, self._tokenizer.templates.fault
        if spec.chat and fault:
            raise ConfigError(f"{spec.name} is to be prompted as a chat model. {fault} Or pass --hf-type base.")
        return not fault and not spec.meta if spec.chat is None else spec.chat

    def _sampling(self, model: Model) -> dict[str, Any]:
        spec = self.spec
        options = spec.sampling(model.defaults.sampling) | {"max_tokens": self._reply}
        params = SamplingParams(**options)
        options["stop"] = [*(params.stop or ()), *self.definition.stop]
        options["stop_token_ids"] = ends = [*(params.stop_token_ids or ()), *(spec.meta.eos if spec.meta else ())]
        options["seed"] = (spec.config.seed or 0) if params.seed is None else params.seed
        for token in (*ends, *(params.logit_bias or ()), *(params.allowed_token_ids or ())):
            if not 0 <= token < model.sampleable:
                raise ConfigError(f"{spec.name} has no token {token}. Use ids from 0 to {model.sampleable - 1}.")
        if params.structured_outputs:
            Grammars(self._tokenizer, model.sampleable, model.eos).compile(params.structured_outputs)
        return options

    def params(self, job: Job) -> SamplingParams:
        """An item's seed does not depend on the other items, or on the order."""
        seed = int(digest(self.sampling["seed"], job.key), 16)
        return SamplingParams(**self.sampling | {"seed": seed})

    def prompt(self, job: Job) -> Prompt:
        if self.definition.scoring == "perplexity":
            return Prompt(self._tokenizer.decode(self.window(job)), [])
        own, spec, item = self.definition, self.spec, job.item
        shots = [*own.examples, *((fill(own.human, it.fields), self._answer(it, it.gold)) for it in job.subject.shots)]
        parts = own.layout, fill(own.header, item.fields), shots[: job.shots], self.question(job)
        if self.chat:
            frame = prompt_formats.chat(self._tokenizer, spec.template_options, *parts)
        else:
            frame = spec.meta.frame(*parts) if spec.meta else prompt_formats.plain(*parts)
        if own.scoring not in BY_LIKELIHOOD:
            return Prompt(frame.prompt, [])
        return Prompt(frame.prompt + frame.before, [self._answer(item, it) + frame.after for it in item.options])

    def question(self, job: Job) -> str:
        text = fill(self.definition.human, job.item.fields)
        return text if job.kept is None else text[: job.kept // 2] + text[len(text) - (job.kept + 1) // 2 :]

    def encode(self, text: str) -> list[int]:
        """A chat template writes BOS itself."""
        return self._tokenizer.encode(text, add_special_tokens=not self.chat)

    def window(self, job: Job) -> list[int]:
        size = self.window_size
        return self._texts[job.subject.name][job.number * size : (job.number + 1) * size].tolist()

    def is_cut(self, job: Job) -> bool:
        return job.kept is not None or job.shots < len(self.definition.examples) + len(job.subject.shots)

    def digest(self, job: Job) -> str:
        """A hash of all that the item's result depends on, except the model."""
        if self.definition.scoring == "perplexity":
            return digest(self.window(job))
        sampling = self.sampling
        if self.replies and job.tokens == self._context:  # the context may be what ends the reply
            sampling = sampling | {"max_tokens": min(self._reply, self._context - self._length(job))}
        return digest(self.prompt(job), self.definition.scoring, job.item.gold, sampling)

    def _answer(self, item: Item, gold: str) -> str:
        chosen = {"answer": gold, "option": item.options[gold]} if item.options else {}
        return fill(self.definition.bot, {**item.fields, **chosen})

    def _text(self, subject: Subject) -> "array[int]":
        ids = array("i", self.encode("\n\n".join(item.fields["text"] for item in subject.items)))
        if len(ids) < 2:
            raise ConfigError(f"{self.data.asked} holds no text to score. Check that it is the right file.")
        return ids

    def _windows(self, subject: Subject) -> Iterator[Job]:
        ids, size = self._texts[subject.name], self.window_size
        for number, start in enumerate(range(0, len(ids) - 1, size)):
            yield Job(subject, number, min(size, len(ids) - start))

    def _fit(self, subject: Subject, number: int) -> Job:
        """To fit, drops shots from the last, as OpenCompass does, and then the middle of the question."""
        for shots in range(len(self.definition.examples) + len(subject.shots), -1, -1):
            job = Job(subject, number, 0, shots)
            if (length := self._length(job)) <= self._room:
                break
        else:
            sizes = range(len(self.question(job)))
            kept = bisect_left(sizes, True, key=lambda size: self._length(job._replace(kept=size)) > self._room) - 1
            job = job._replace(kept=kept)
            if kept < 1 or (length := self._length(job)) > self._room:
                raise ConfigError(
                    f"Item {number} of {self.data.asked} {subject.name} does not fit in {self._room} tokens for "
                    f"{self.spec.name}, even when it is cut. Raise max_seq_len or max_model_len."
                )
        if length + self.sampling.get("min_tokens", 0) > self._context:
            raise ConfigError(
                f"Item {number} of {self.data.asked} leaves {self._context - length} tokens for {self.spec.name}'s "
                "reply, fewer than min_out_len. Lower that, or raise max_model_len."
            )
        return job._replace(tokens=min(self._context, length + self._reply))

    def _length(self, job: Job) -> int:
        """An upper bound, which is exact near the limit."""
        try:
            text, endings = self.prompt(job)
            if len(self._tokenizer.tail(text, self._room)) < len(text):
                return self._room + 1
            length = len(self.encode(text))
        except RequestError as error:
            raise ConfigError(
                f"Item {job.number} of {self.data.asked} cannot be given to {self.spec.name}. {error}"
            ) from None
        if not endings or length > self._room + _JOIN_SLACK:
            return length
        bound = length + _JOIN_SLACK + max(len(self.encode(ending)) for ending in endings)
        return bound if bound <= self._room else max(len(self.encode(text + ending)) for ending in endings)
