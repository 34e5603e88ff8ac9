"""Abreast: a fast, reproducible LLM inference engine in pure Python.

The names in ``__all__`` are the public API. They load on first use, so that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.core.beam_params import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from abreast.core.errors import AbreastError
    from abreast.core.outputs import CompletionOutput, Logprob, RequestOutput, ScoreOutput
    from abreast.core.prompts import TextPrompt, TokensPrompt
    from abreast.core.sampling_params import SamplingParams
    from abreast.core.structured import StructuredOutputsParams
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
    "BeamSearchOutput": "core.beam_params",
    "BeamSearchParams": "core.beam_params",
    "BeamSearchSequence": "core.beam_params",
    "StructuredOutputsParams": "core.structured",
    "CompletionOutput": "core.outputs",
    "Logprob": "core.outputs",
    "RequestOutput": "core.outputs",
    "SamplingParams": "core.sampling_params",
    "ScoreOutput": "core.outputs",
    "TextPrompt": "core.prompts",
    "TokensPrompt": "core.prompts",
}


def __getattr__(name: str) -> Any:
    if name == "distributed":
        return importlib.import_module("abreast.distributed")
    if name not in _HOMES:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"abreast.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
