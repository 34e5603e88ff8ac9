"""What a request returns. The names are vLLM's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from abreast.api.lora import LoRARequest


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    """1 for the likeliest token."""
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    """None unless logprobs were asked for."""
    logprobs: Sequence[dict[int, Logprob]] | None
    """A dict for each token. That token is its first key, and the top ones follow."""
    finish_reason: str | None = None
    """``stop``, ``length``, ``abort`` or ``error``."""
    stop_reason: int | str | None = None
    """The stop string or stop token. None for the model's own end of sequence."""
    lora_request: None = None
    message: dict[str, Any] | None = field(default=None, compare=False)
    """Of a chat that has finished: the reply as OpenAI's API gives it, which can be added to the conversation."""

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return list((self.message or {}).get("tool_calls", ()))

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[dict[int, Logprob] | None] | None
    """As long as the prompt. Entry 0 is None, and entry i scores token i given those before it."""
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    metrics: None = None
    lora_request: LoRARequest | None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None


@dataclass
class ScoreOutput:
    logprob: float
    """The sum of ``logprobs``."""
    logprobs: list[float]
    """Of the tokens that were scored, which are the last of ``token_ids``."""
    token_ids: list[int]
    """Of the whole string."""
    is_greedy: bool
    """Each scored token was the likeliest."""
