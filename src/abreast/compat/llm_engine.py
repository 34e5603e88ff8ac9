"""The engine that a program steps itself."""

import os
from collections.abc import Iterable
from typing import Any

from abreast.api.lora import LoRARequest
from abreast.api.outputs import RequestOutput
from abreast.api.prompts import Prompt
from abreast.api.sampling_params import SamplingParams
from abreast.compat.engines import Ported
from abreast.core.errors import GenerationError, RequestError
from abreast.engine import calls
from abreast.engine.async_llm import request_ids as listed
from abreast.engine.llm import LoadedModel
from abreast.engine.output_reader import OutputReader
from abreast.options.foreign import foreign_keywords
from abreast.options.kinds import INTEGER, TEXT
from abreast.scheduler.sequence import Flow


class LLMEngine(Ported, LoadedModel):
    """Call ``add_request``, and then ``step`` while ``has_unfinished_requests``, all from one thread."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._readers: dict[str, OutputReader] = {}
        self._flows: dict[int, Flow] = {}

    @foreign_keywords
    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
    ) -> str:
        """Requests of one priority start in the order of these calls, whatever ``arrival_time`` says."""
        priority = INTEGER.check("priority", priority, RequestError)
        if TEXT.check("request_id", request_id, RequestError) in self._readers:
            raise RequestError(f"request_id {request_id!r} is in use. Give each open request its own.")
        (request,), compact = calls.prepare(self._engine, [prompt], params, lora_request=lora_request)
        request.id = request_id
        if not self._readers:
            self._flows.clear()
        self._readers[request_id] = OutputReader(request, compact)
        self._engine.submit(request, self._flows.setdefault(priority, Flow(priority)))
        return request_id

    def step(self) -> list[RequestOutput]:
        """An output for each request that has grown. If one has failed, the error's ``outputs`` holds them all."""
        engine = self._engine
        engine.check_open()
        if engine.busy:
            engine.step()
        # Once the engine is idle all are read, in case Ctrl-C came between an earlier step and its reading.
        names = [request.id for request in engine.take_changed()] if engine.busy else list(self._readers)
        readers = [self._readers[name] for name in dict.fromkeys(names) if name in self._readers]
        outputs = [output for reader in readers if (output := reader.read())]
        ended = [self._readers.pop(reader.request.id).request for reader in readers if reader.done]
        if failed := next((request for request in ended if request.error), None):
            error = GenerationError(f"Request {failed.id!r} failed. {failed.error}")
            error.outputs = outputs
            raise error
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no further output. An id that is not open is ignored."""
        for name in listed(request_ids):
            if reader := self._readers.pop(name, None):
                self._engine.abort(reader.request)

    def has_unfinished_requests(self) -> bool:
        return bool(self._readers)

    def get_num_unfinished_requests(self) -> int:
        return len(self._readers)
