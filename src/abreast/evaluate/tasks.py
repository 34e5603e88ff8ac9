"""A task is one model on one dataset. It knows each item's prompt before the model runs."""

import hashlib
import json
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import ConfigError, RequestError
from abreast.core.notices import notice
from abreast.evaluate import prompt_formats
from abreast.evaluate.data import Dataset, Subject
from abreast.evaluate.definition import BY_LIKELIHOOD, BY_REPLY, OPEN_ANSWER, PLACEHOLDER
from abreast.evaluate.items import Item
from abreast.evaluate.model_specs import ModelSpec
from abreast.evaluate.queries import Failure, Generation, Messages, Query, Scoring
from abreast.evaluate.scorers import numbers
from abreast.evaluate.tables import column_name

JobKey = tuple[str, int, int, int]
"""The subject, the item's index, the sample and the turn."""


class Job(NamedTuple):
    """One reply or comparison to run. It does not store its prompt: a large dataset's would not fit in the plan."""

    subject: Subject
    number: int
    tokens: int = 0
    """An upper bound on the prompt and the reply together."""
    shots: int = 0
    kept: int | None = None
    """How many characters of the question are kept, if it had to be cut."""
    sample: int = 0
    turn: int = 0

    @property
    def key(self) -> JobKey:
        return self.subject.name, self.number, self.sample, self.turn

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


class Task(ABC):
    def __init__(
        self, spec: ModelSpec, data: Dataset, limit: int | None, context: int, defaults: Mapping[str, Any]
    ) -> None:
        self.spec, self.data, self.definition = spec, data, data.definition
        self.replies = self.definition.scoring in BY_REPLY
        self.system = self.definition.system or spec.system
        self.said: dict[JobKey, str] = {}
        """The replies that later turns follow."""
        own = self.definition
        wanted = spec.max_tokens or own.max_tokens or spec.default_max_tokens or own.default_max_tokens
        self._context, self._reply = context, wanted if self.replies else 0
        self._room = min(context - min(self._reply, context // 2), spec.max_seq_len or context)
        self.sampling = self._sampling(defaults) if self.replies else {}
        self.chat = self._uses_chat()
        self.window_size = min(self.definition.window, self._room)
        limit = min(filter(None, (limit, data.limit)), default=None)
        if self.definition.scoring == "perplexity":
            self._texts = {subject.name: self._text(subject) for subject in data.subjects}
            windows = {subject.name: list(self._windows(subject)) for subject in data.subjects}
            self.sizes = {name: len(each) for name, each in windows.items()}
            self.jobs = [job for each in windows.values() for job in each[:limit]]
        else:
            subjects = self._lengths_that_fit() if self.definition.reader == "needle" else data.subjects
            self.sizes = {subject.name: len(subject.items) for subject in subjects}
            self.jobs = [job for it in subjects for at in range(len(it.items[:limit])) for job in self._jobs(it, at)]
        if cut := sum(map(self.is_cut, self.jobs)):
            notice(
                f"{cut} of the {len(self.jobs)} prompts of {data.asked} are over {self._room} tokens for "
                f"{spec.name}, and lose shots or the middle of their question."
            )

    @abstractmethod
    def _uses_chat(self) -> bool:
        """Also checks that the model can be asked as this dataset needs."""

    @abstractmethod
    def _render(self, messages: Messages) -> str: ...

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def _decode(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    def _generation(self, job: Job) -> Generation: ...

    @abstractmethod
    def _holds(self, subject: Subject) -> bool:
        """Whether the context holds one length of the needle test uncut."""

    @abstractmethod
    def _fit(self, job: Job) -> Job: ...

    def _reply_limit(self, job: Job) -> int:
        return self._reply

    def _sampling(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        spec = self.spec
        options = spec.sampling(defaults) | {"max_tokens": self._reply}
        params = SamplingParams(**options)
        if self.definition.samples > 1 and (params.temperature == 0 or params.top_k == 1):
            raise ConfigError(
                f"{spec.name} is greedy, so its {self.definition.samples} samples of an item would be one reply. Add "
                "--generation-kwargs temperature=0.8, or leave out --samples."
            )
        options["stop"] = [*(params.stop or ()), *self.definition.stop]
        options["stop_token_ids"] = [*(params.stop_token_ids or ()), *(spec.meta.eos if spec.meta else ())]
        options["seed"] = (spec.config.seed or 0) if params.seed is None else params.seed
        return options

    def sampling_of(self, job: Job) -> dict[str, Any]:
        """An item's seed does not depend on the other items, or on the order."""
        key = job.key if job.sample or job.turn else job.key[:2]
        return self.sampling | {"seed": int(digest(self.sampling["seed"], key), 16)}

    def query(self, job: Job) -> Query | Failure:
        if self.definition.scoring == "perplexity":
            tokens = self.window(job)
            return Scoring(tokens[:1], [tokens[1:]], include_context=True)
        if not self.replies:
            return Scoring(*self.prompt(job), include_context=self.definition.scoring == "whole_loss")
        if job.turn and job._replace(turn=job.turn - 1).key not in self.said:
            return Failure("The turn before it failed.")
        try:
            return self._generation(job)
        except RequestError as error:
            return Failure(str(error))

    def prompt(self, job: Job, blank: bool = False) -> Prompt:
        """``blank`` leaves out the model's own earlier replies."""
        if self.definition.scoring == "perplexity":
            return Prompt(self._decode(self.window(job)), [])
        own, item = self.definition, job.item
        if self.chat:
            return Prompt(self._render(self.messages(job, blank)), [])
        system = item.system or self.system
        header = (f"{system}\n\n" if system else "") + fill(own.header, item.fields)
        parts = own.layout, header, [*self._shots(job), *self.before(job, blank)], self.question(job)
        frame = self.spec.meta.frame(*parts) if self.spec.meta and own.chat else prompt_formats.plain(*parts)
        if own.scoring not in BY_LIKELIHOOD:
            return Prompt(frame.prompt, [])
        return Prompt(frame.prompt + frame.before, [self._answer(item, it) + frame.after for it in item.options])

    def messages(self, job: Job, blank: bool = False) -> Messages:
        own, pairs = self.definition, [*self._shots(job), *self.before(job, blank)]
        header = fill(own.header, job.item.fields)
        return prompt_formats.messages(job.item.system or self.system, own.layout, header, pairs, self.question(job))

    def _shots(self, job: Job) -> list[tuple[str, str]]:
        own = self.definition
        rows = ((fill(own.human, it.fields), self._answer(it, it.gold)) for it in job.subject.shots)
        return [*own.examples, *rows][: job.shots]

    def before(self, job: Job, blank: bool = False) -> list[tuple[str, str]]:
        """The conversation so far: the item's own, and then the model's earlier turns."""
        earlier = [job._replace(turn=turn, kept=None) for turn in range(job.turn)]
        return [*job.item.history, *((self.question(it), "" if blank else self.said.get(it.key, "")) for it in earlier)]

    def question(self, job: Job) -> str:
        text = job.item.follow_ups[job.turn - 1] if job.turn else fill(self.definition.human, job.item.fields)
        return text if job.kept is None else text[: job.kept // 2] + text[len(text) - (job.kept + 1) // 2 :]

    def window(self, job: Job) -> list[int]:
        size = self.window_size
        return self._texts[job.subject.name][job.number * size : (job.number + 1) * size].tolist()

    def is_cut(self, job: Job) -> bool:
        return job.kept is not None or job.shots < len(self.definition.examples) + len(job.subject.shots)

    def digest(self, job: Job) -> str:
        """A hash of all that the item's reply or losses depend on, except the model.

        The scorers of open answers share one name here, so that stored replies can be scored by any of them.
        """
        scoring = self.definition.scoring
        if scoring == "perplexity":
            return digest(self.window(job))
        sampling = self.sampling | {"max_tokens": self._reply_limit(job)} if self.replies else {}
        # Format 1 has only the denominator of a fraction here.
        gold = numbers.last_number(job.item.gold) if scoring == "number" else job.item.gold
        return digest(self.prompt(job, True), "exact" if scoring in OPEN_ANSWER else scoring, gold, sampling)

    def _answer(self, item: Item, gold: str) -> str:
        chosen = {"answer": gold, "option": item.options[gold]} if item.options else {}
        return fill(self.definition.bot, {**item.fields, **chosen})

    def _jobs(self, subject: Subject, number: int) -> Iterator[Job]:
        whole = Job(subject, number, shots=len(self.definition.examples) + len(subject.shots))
        turns = [self._fit(whole._replace(turn=turn)) for turn in range(1 + len(whole.item.follow_ups))]
        return (job._replace(sample=sample) for sample in range(self.definition.samples) for job in turns)

    def _lengths_that_fit(self) -> list[Subject]:
        """A prompt that was cut might have lost the needle."""
        kept = [subject for subject in self.data.subjects if self._holds(subject)]
        left_out = ", ".join(it.name for it in self.data.subjects if not any(it is other for other in kept))
        if not kept:
            raise ConfigError(
                f"No length of {self.data.asked} fits in {self.spec.name}'s {self._room} tokens. Raise max_seq_len or "
                "max_model_len, or extend the definition with shorter lengths."
            )
        if left_out:
            notice(f"{self.data.asked} leaves out {left_out}, which {self.spec.name}'s context does not hold.")
        return kept

    def _text(self, subject: Subject) -> "array[int]":
        text = "\n\n".join(item.fields["text"] for item in subject.items)
        if not text.strip() or len(ids := array("i", self.encode(text))) < 2:
            raise ConfigError(f"{self.data.asked} holds no text to score. Check that it is the right file.")
        return ids

    def _windows(self, subject: Subject) -> Iterator[Job]:
        ids, size = self._texts[subject.name], self.window_size
        for number, start in enumerate(range(0, len(ids) - 1, size)):
            yield Job(subject, number, min(size, len(ids) - start))
