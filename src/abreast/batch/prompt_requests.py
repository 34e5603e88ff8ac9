"""From a line of ``abreast generate`` that needs none of the server's code to the engine's request."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from abreast.batch.defaults import reply_params
from abreast.batch.lines import Json
from abreast.batch.prompt_file import PROMPT_KEYS, conversation, sampling_fields
from abreast.engine import calls
from abreast.engine.engine import Engine
from abreast.engine.request import Request
from abreast.text.chat.request import Chat


class Prompting(NamedTuple):
    """The command's flags."""

    sampling: Mapping[str, Any]
    raw: bool
    system: str | None
    server: Mapping[str, Any]

    def messages(self, engine: Engine, fields: Json) -> list[Any] | None:
        tokenizer = engine.model.tokenizer
        as_chat = not self.raw and tokenizer is not None and not tokenizer.templates.fault
        return conversation(fields, as_chat, self.system)

    def request(self, engine: Engine, fields: Json, seed: int | None = None) -> Request:
        params = reply_params(engine.model.defaults.sampling, {**self.sampling, **sampling_fields(fields)})
        if params.seed is None:
            params.seed = seed
        if (messages := self.messages(engine, fields)) is None:
            prompt = {key: fields[key] for key in PROMPT_KEYS if fields.get(key) is not None}
            return calls.prepare(engine, [prompt], params)[0][0]
        return calls.prepare(engine, [Chat(messages)], params)[0][0]
