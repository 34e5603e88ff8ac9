"""The forms that a prompt takes."""

from collections.abc import Mapping
from typing import Any, TypedDict


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


Prompt = str | TextPrompt | TokensPrompt
Message = Mapping[str, Any]
