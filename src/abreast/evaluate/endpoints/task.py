"""A task whose model is behind an endpoint. There is no tokenizer, so a prompt is sent whole."""

import sys
from collections.abc import Sequence

from abreast.evaluate.data import Dataset, Subject
from abreast.evaluate.endpoints.endpoint import Endpoint
from abreast.evaluate.model_specs import ModelSpec
from abreast.evaluate.queries import Generation, Messages
from abreast.evaluate.tasks import Job, Task, digest


class EndpointTask(Task):
    def __init__(self, spec: ModelSpec, endpoint: Endpoint, data: Dataset, limit: int | None) -> None:
        self.endpoint = endpoint
        super().__init__(spec, data, limit, endpoint.context or sys.maxsize, endpoint.defaults)

    def _uses_chat(self) -> bool:
        if not self.replies:
            self.endpoint.check_echo(self.data.asked)
            return False
        wanted = self.definition.chat and self.spec.chat is not False
        if wanted and self.endpoint.can_reply(self.sampling, chat=True, required=bool(self.spec.chat)):
            return True
        self.endpoint.can_reply(self.sampling, chat=False)
        return False

    def _render(self, messages: Messages) -> str:
        return "\n\n".join(f"[{message['role']}]\n{message['content']}" for message in messages)

    def encode(self, text: str) -> list[int]:
        return self.endpoint.tokenize(text)

    def _decode(self, tokens: Sequence[int]) -> str:
        return f"{len(tokens)} tokens"

    def _generation(self, job: Job) -> Generation:
        return Generation(self.messages(job) if self.chat else self.prompt(job).text, self.sampling_of(job))

    def _holds(self, subject: Subject) -> bool:
        return int((self.definition.subjects or {})[subject.name][0]) <= self._context

    def _fit(self, job: Job) -> Job:
        return job

    def digest(self, job: Job) -> str:
        own, extra = super().digest(job), self.endpoint.settings.extra_body
        return digest(own, extra) if extra and self.replies else own
