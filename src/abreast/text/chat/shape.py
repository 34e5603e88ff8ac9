"""What a reply may hold, and how it is read."""

import secrets
import string
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from abreast.text.chat.events import joined
from abreast.text.chat.formats import THINK, ReplyFormat
from abreast.text.chat.parser import ReplyParser, Start
from abreast.text.chat.thinking import Thinking


@dataclass(frozen=True)
class ReplyShape:
    form: ReplyFormat
    """With no format of calls unless there are tools."""
    start: Start
    silent: frozenset[int]
    """The special tokens that its text leaves out."""
    schemas: Mapping[str, Any] = field(default_factory=dict)
    enforced: bool = False
    forced: bool = False
    parallel: bool = True
    short_ids: bool = False
    frame: str | None = None
    """The grammar round that of ``structured_outputs``."""
    thinking: Thinking | None = None
    as_think_block: bool = False
    """The text has ``<think>`` in place of the model's own markup."""

    def parser(self) -> ReplyParser:
        if self.as_think_block:
            return ReplyParser(ReplyFormat(), {})
        options = {"enforced": self.enforced, "forced": self.forced, "parallel": self.parallel}
        return ReplyParser(self.form, self.schemas, self.start, **options)

    def new_id(self, prefix: str = "call_") -> str:
        """For a call."""
        if self.short_ids:
            return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return prefix + uuid.uuid4().hex[:24]

    def message(self, text: str, finish_reason: str) -> dict[str, Any]:
        """A whole reply, in OpenAI's form."""
        parts = joined(self.parser().feed(text, finish_reason))
        functions = [{"name": it.name, "arguments": it.arguments} for it in parts.calls]
        calls = [{"id": self.new_id(), "type": "function", "function": it} for it in functions]
        message = {"role": "assistant", "content": parts.text or (None if calls else "")}
        return message | {key: it for key, it in (("reasoning_content", parts.reasoning), ("tool_calls", calls)) if it}


class ThinkBlock:
    """Rewrites a reply, chunk by chunk, for callers that read only text."""

    def __init__(self, shape: ReplyShape) -> None:
        self._parser, self._kind = replace(shape, as_think_block=False).parser(), "text"

    def __call__(self, chunk: str, last: bool) -> str:
        written = []
        for kind, text in self._parser.feed(chunk, "length" if last else None):
            if kind != self._kind:
                written.append(f"{THINK.opener}\n" if kind == "reasoning" else f"\n{THINK.closer}\n\n")
            written.append(text)
            self._kind = kind
        return "".join(written)
