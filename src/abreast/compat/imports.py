"""vLLM's module paths, such as ``abreast.lora.request``. They have no files, and are made from ``MODULES``."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

MODULES = {
    "sampling_params": "SamplingParams BeamSearchParams StructuredOutputsParams GuidedDecodingParams RequestOutputKind",
    "pooling_params": "PoolingParams",
    "outputs": "RequestOutput CompletionOutput PoolingRequestOutput EmbeddingRequestOutput EmbeddingOutput "
    "ScoringRequestOutput ScoringOutput",
    "logprobs": "Logprob",
    "sequence": "Logprob",
    "beam_search": "BeamSearchOutput BeamSearchSequence",
    "inputs": "PromptType TextPrompt TokensPrompt",
    "inputs.data": "PromptType TextPrompt TokensPrompt",
    "lora": "",
    "lora.request": "LoRARequest",
    "engine.arg_utils": "EngineArgs AsyncEngineArgs",
    "engine.async_llm_engine": "AsyncLLMEngine",
    "engine.llm_engine": "LLMEngine",
    "entrypoints": "",
    "entrypoints.llm": "LLM",
    "entrypoints.openai": "",
    "entrypoints.openai.api_server": "",
    "entrypoints.openai.run_batch": "",
    "utils": "FlexibleArgumentParser random_uuid",
    "utils.argparse_utils": "FlexibleArgumentParser",
    "utils.print_utils": "print_embeddings",
    "v1": "",
    "v1.engine": "",
    "v1.engine.async_llm": "AsyncLLM",
    "v1.engine.llm_engine": "LLMEngine",
    "v1.metrics": "",
    "v1.metrics.reader": "Metric Counter Gauge Histogram Vector",
}
"""Under ``abreast.``, with the names in each."""
COMMANDS = {"abreast.entrypoints.openai.api_server": "serve", "abreast.entrypoints.openai.run_batch": "run-batch"}
"""What ``python -m`` runs for these."""
_HOMES = {
    "compat.small_names": "GuidedDecodingParams PromptType RequestOutputKind print_embeddings random_uuid",
    "compat.metrics": MODULES["v1.metrics.reader"],
    "compat.parser": "FlexibleArgumentParser",
}
"""Of the names that ``abreast`` itself does not export."""


def find(name: str) -> Any:
    home = next((f"abreast.{home}" for home, names in _HOMES.items() if name in names.split()), "abreast")
    return getattr(importlib.import_module(home), name)


class Finder:
    """The last in ``sys.meta_path``, so it is asked only for what has no file.

    Python drops the message of a module's AttributeError in ``from a import b``, but first looks for a module ``a.b``.
    So every module here is a package, and ``find_spec`` also explains the names that are missing.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("abreast."):
            return None
        if name.removeprefix("abreast.") in MODULES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]  # importlib.abc is slow to import
        if name.removesuffix(".__main__") in COMMANDS:
            main = os.path.join(os.path.dirname(__file__), "main.py")
            return ModuleSpec(name, SourceFileLoader(name, main), origin=main)
        from abreast.compat.missing import check_import

        check_import(name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = MODULES[module.__name__.removeprefix("abreast.")].split()

        def get(name: str) -> Any:
            return find(name) if name in names else submodule(module.__name__, name)

        vars(module).update(__all__=names, __getattr__=get)


def submodule(parent: str, name: str) -> ModuleType:
    """For a module's ``__getattr__``."""
    if f"{parent}.{name}".removeprefix("abreast.") in MODULES:
        return importlib.import_module(f"{parent}.{name}")
    from abreast.compat.missing import attribute_error

    raise attribute_error(f"module {parent!r}", name, f"{parent}.{name}")


def install() -> None:
    sys.meta_path.append(Finder())
