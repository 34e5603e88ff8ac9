"""A task whose model is loaded here. Each prompt is fitted to the context before that."""

from bisect import bisect_left
from collections.abc import Sequence

from abreast.api.sampling_params import SamplingParams
from abreast.core.errors import ConfigError, RequestError
from abreast.evaluate import prompt_formats
from abreast.evaluate.data import Dataset, Subject
from abreast.evaluate.model_specs import ModelSpec
from abreast.evaluate.queries import Generation, Messages
from abreast.evaluate.tasks import Job, Task
from abreast.runner.model import Model
from abreast.text.grammar import Grammars

_JOIN_SLACK = 8
"""An upper bound on the tokens that joining two texts can add."""
_REPLY_GROWTH = 3
"""A reply's text may take more tokens than it was written in: three, where each was a broken character."""


class LocalTask(Task):
    def __init__(self, spec: ModelSpec, model: Model, data: Dataset, limit: int | None) -> None:
        assert model.tokenizer is not None
        self._tokenizer, self.vocabulary = model.tokenizer, model.sampleable
        context = min(model.program.context, spec.config.max_model_len or model.program.context)
        super().__init__(spec, data, limit, context, model.defaults.sampling)
        if not self.replies:
            return
        params = SamplingParams(**self.sampling)
        for token in (*(params.stop_token_ids or ()), *(params.logit_bias or ()), *(params.allowed_token_ids or ())):
            if not 0 <= token < model.sampleable:
                raise ConfigError(f"{spec.name} has no token {token}. Use ids from 0 to {model.sampleable - 1}.")
        if params.thinking_token_budget is not None and not self.chat:
            raise ConfigError(
                f"thinking_token_budget needs a chat template, and {spec.name} gets {data.asked} as plain text. "
                "Leave it out."
            )
        if params.structured_outputs:
            Grammars(self._tokenizer, model.sampleable, model.eos).compile(params.structured_outputs)

    def _uses_chat(self) -> bool:
        spec, fault = self.spec, self._tokenizer.templates.fault
        if not (self.replies and self.definition.chat):
            return False
        if spec.chat and fault:
            raise ConfigError(f"{spec.name} is to be prompted as a chat model. {fault} Or pass --hf-type base.")
        return not fault and not spec.meta if spec.chat is None else spec.chat

    def _render(self, messages: Messages) -> str:
        return prompt_formats.render(self._tokenizer, self.spec.template_options, messages)

    def encode(self, text: str) -> list[int]:
        """A chat template writes BOS itself."""
        return self._tokenizer.encode(text, add_special_tokens=not self.chat)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    def _generation(self, job: Job) -> Generation:
        text = self.prompt(job).text
        return Generation(self.encode(text), self.sampling_of(job), text if self.chat else None)

    def _holds(self, subject: Subject) -> bool:
        return all(self._length(Job(subject, number)) <= self._room for number in range(len(subject.items)))

    def _reply_limit(self, job: Job) -> int:
        if job.tokens == self._context:  # the context may be what ends the reply
            return min(self._reply, self._context - self._length(job, blank=True))
        return self._reply

    def _fit(self, job: Job) -> Job:
        """To fit, drops shots from the last, as OpenCompass does, and then the middle of the question."""
        for shots in range(job.shots, -1, -1):
            job = job._replace(shots=shots)
            if (length := self._length(job)) <= self._room:
                break
        else:
            sizes = range(len(self.question(job)))
            kept = bisect_left(sizes, True, key=lambda size: self._length(job._replace(kept=size)) > self._room) - 1
            job = job._replace(kept=kept)
            if kept < 1 or (length := self._length(job)) > self._room:
                raise ConfigError(
                    f"Item {job.number} of {self.data.asked} {job.subject.name} does not fit in {self._room} tokens "
                    f"for {self.spec.name}, even when it is cut. Raise max_seq_len or max_model_len."
                )
        if length + self.sampling.get("min_tokens", 0) > self._context:
            raise ConfigError(
                f"Item {job.number} of {self.data.asked} leaves {self._context - length} tokens for "
                f"{self.spec.name}'s reply, fewer than min_out_len. Lower that, or raise max_model_len."
            )
        earlier = job.turn * (_REPLY_GROWTH * self._reply + _JOIN_SLACK)
        return job._replace(tokens=min(self._context, length + earlier + self._reply))

    def _length(self, job: Job, blank: bool = False) -> int:
        """An upper bound, which is exact near the limit."""
        try:
            text, endings = self.prompt(job, blank)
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
