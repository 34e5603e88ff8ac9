"""Abreast: a fast, reproducible LLM inference engine in pure Python.

The names in ``__all__`` are the public API. They load on first use, so that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.api.beam_params import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from abreast.api.outputs import CompletionOutput, Logprob, RequestOutput, ScoreOutput
    from abreast.api.prompts import TextPrompt, TokensPrompt
    from abreast.api.sampling_params import SamplingParams
    from abreast.api.structured import StructuredOutputsParams
    from abreast.core.errors import AbreastError
    from abreast.engine.async_llm import AsyncLLM
    from abreast.engine.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AbreastError",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "ScoreOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

_HOMES = {
    "LLM": "engine.llm",
    "AbreastError": "core.errors",
    "AsyncLLM": "engine.async_llm",
    "BeamSearchOutput": "api.beam_params",
    "BeamSearchParams": "api.beam_params",
    "BeamSearchSequence": "api.beam_params",
    "StructuredOutputsParams": "api.structured",
    "CompletionOutput": "api.outputs",
    "Logprob": "api.outputs",
    "RequestOutput": "api.outputs",
    "SamplingParams": "api.sampling_params",
    "ScoreOutput": "api.outputs",
    "TextPrompt": "api.prompts",
    "TokensPrompt": "api.prompts",
}


def __getattr__(name: str) -> Any:
    if name == "distributed":
        return importlib.import_module("abreast.distributed")
    if name not in _HOMES:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"abreast.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
