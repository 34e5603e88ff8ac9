"""The bodies of requests. Types and sizes are checked here, and ranges by the engine's own parameters."""

import itertools
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, WrapValidator

from abreast.server.settings import (
    MAX_BAD_WORDS,
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
)

Json = dict[str, Any]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]


def _in_parts(value: Any, validate: Callable[[Any], Any]) -> Any:
    """As ``fail_fast`` does for a list, this keeps a million bad entries from becoming a million errors."""
    if not isinstance(value, dict):
        return validate(value)
    entries, result = iter(value.items()), Json()
    while part := dict(itertools.islice(entries, 1024)):
        result |= validate(part)
    return result


def within_parts(body: Any, key: str) -> Any:
    """Each part of a message becomes a model, on the event loop. So they are counted first."""
    found = [body.get(key), body.get("system")] if isinstance(body, dict) else []
    for parts in (it for it in found if isinstance(it, list)):  # it grows meanwhile
        if len(found) + len(parts) > MAX_PARTS:
            raise ValueError(f"The request has over {MAX_PARTS} messages and parts. Join some, or leave some out")
        for part in parts:
            inner = (
                [part[it] for it in ("content", "output", "summary") if it in part] if isinstance(part, dict) else []
            )
            found += inner or [None]
    return body


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class ModelBody(Body):
    model: str | None = None


class JsonSchema(Body):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampled(ModelBody):
    """The fields of SamplingParams, under the same names."""

    n: int | None = Field(None, le=MAX_CHOICES)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] | Stop | None = None
    stop_token_ids: Ids | None = Field(None, max_length=MAX_STOPS)
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    logit_bias: Annotated[dict[str, float], WrapValidator(_in_parts)] | None = None
    allowed_token_ids: Ids | None = None
    bad_words: list[Stop] | None = Field(None, max_length=MAX_BAD_WORDS)
    thinking_token_budget: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None


class Generation(Sampled):
    max_completion_tokens: int | None = None
    priority: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_token_ids: bool | None = None

    use_beam_search: bool | None = None
    best_of: int | None = Field(None, ge=1)
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, fail_fast=True)
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None


class CompletionBody(Generation):
    prompt: str | list[Any] = Field(examples=["Once upon a time", [1, 2, 3]])
    logprobs: int | None = None


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    function: CalledFunction


class ChatMessage(Body):
    role: str = Field(examples=["user"])
    content: str | list[Any] | None = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)


class Function(Body):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Conversation(ModelBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ChatBody(Generation, Conversation):
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: str | dict[str, Any] | None = Field(None, examples=["auto", "none", "required"])
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None


class TokenizeBody(Conversation):
    """A prompt, or messages."""

    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: Ids


class JittorBody(Sampled):
    prompt: str
    history: list[tuple[str, str]] | None = Field(None, max_length=MAX_MESSAGES // 2)
    max_length: int | None = None
