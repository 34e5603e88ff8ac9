"""Abreast: a fast, reproducible LLM inference engine in pure Python.

The names in ``__all__`` are the public API. They load on first use, so that importing the package costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from abreast.compat import imports as _vllm

if TYPE_CHECKING:
    from abreast.api.beam_params import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from abreast.api.lora import LoRARequest
    from abreast.api.outputs import CompletionOutput, Logprob, RequestOutput, ScoreOutput
    from abreast.api.pooling import (
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingParams,
        PoolingRequestOutput,
        RerankOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from abreast.api.prompts import TextPrompt, TokensPrompt
    from abreast.api.sampling_params import SamplingParams
    from abreast.api.structured import StructuredOutputsParams
    from abreast.compat.engine_args import AsyncEngineArgs, EngineArgs
    from abreast.compat.engines import LLM, AsyncLLM, AsyncLLMEngine
    from abreast.compat.llm_engine import LLMEngine
    from abreast.core.errors import AbreastError

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AbreastError",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RerankOutput",
    "SamplingParams",
    "ScoreOutput",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

_API = "api.beam_params", "api.lora", "api.outputs", "api.prompts", "api.sampling_params", "api.structured"
_HOMES = "core.errors", *_API, "api.pooling", "compat.engine_args", "compat.engines", "compat.llm_engine"
"""Searched in this order, so that the engine is imported only for its own names."""

_vllm.install()


def __getattr__(name: str) -> Any:
    if name == "distributed":
        return importlib.import_module("abreast.distributed")
    if name == "PromptType":
        return _vllm.find(name)
    if name not in __all__:
        return _vllm.submodule(__name__, name)
    modules = (importlib.import_module(f"abreast.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
