"""The engine's options, each defined once. Keywords, flags and the reference page all come from here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from abreast.core.errors import ConfigError, UnknownOptionError
from abreast.core.foreign import ENGINE_OPTIONS, translate
from abreast.core.kinds import (
    INTEGER,
    MAPPING,
    PATH,
    SIZE,
    SWITCH,
    TEXT,
    Kind,
    check_options,
    choice,
    option,
    real,
    whole,
)

_DTYPE = choice("auto", "float16", "bfloat16", "float32", half="float16", float="float32")
_DEVICE = Kind("a device such as cpu, cuda or cuda:1", lambda value: str(value).lower())
_TOKEN = Kind("a token, True or False", lambda value: value if isinstance(value, bool) else TEXT.convert(value))
_LENGTH = Kind(whole(2).expects, lambda value: None if value in (-1, "auto") else whole(2).convert(value), int)


@dataclass(frozen=True)
class EngineConfig:
    model: str = option(dataclasses.MISSING, PATH, "A Hugging Face Hub id, a short name such as llama2, or a folder.")
    tokenizer: str | None = option(None, PATH, "Where the tokenizer is, if not with the model.")
    revision: str | None = option(None, TEXT, "The model's branch, tag or commit on the Hub.")
    tokenizer_revision: str | None = option(None, TEXT, "The tokenizer's branch, tag or commit on the Hub.")
    download_dir: str | None = option(None, PATH, "The folder for downloads, in place of the Hub's own cache.")
    hf_token: str | bool | None = option(None, _TOKEN, "The Hub token for a gated model, in place of HF_TOKEN.")
    hf_overrides: Mapping[str, Any] | None = option(None, MAPPING, "Values that replace those of config.json.")
    chat_template: str | None = option(None, PATH, "A Jinja chat template, or its file, in place of the model's.")
    skip_tokenizer_init: bool = option(False, SWITCH, "Load no tokenizer: token ids in, token ids out.")
    load_format: str = option(
        "auto", choice("auto", "safetensors", "dummy"), "dummy makes random weights, and reads none."
    )
    generation_config: str = option(
        "auto", choice("auto", "vllm"), "auto takes sampling defaults from the model; vllm leaves them neutral."
    )
    override_generation_config: Mapping[str, Any] | None = option(
        None, MAPPING, "Values that replace those of generation_config.json."
    )

    backend: str = option("auto", choice("auto", "cpu", "torch"), "auto is cpu on a CPU, and torch on other devices.")
    device: str = option("auto", _DEVICE, "cpu, or a torch device such as cuda:1. auto takes a GPU if torch sees one.")
    dtype: str = option("auto", _DTYPE, "The number type of the torch backend. auto is 16-bit on a GPU, else float32.")
    num_threads: int | None = option(
        None, whole(1, 1024), "CPU threads. The default is the physical cores that affinity and the cgroup allow."
    )
    seed: int | None = option(None, INTEGER, "Seeds the requests that bring no seed of their own.")

    max_model_len: int | None = option(
        None, _LENGTH, "The most tokens in a prompt and its reply. The default is the model's limit, or what fits."
    )
    max_num_seqs: int = option(256, whole(1), "The most sequences that run at once.")
    max_num_batched_tokens: int | None = option(
        None, whole(1), "The most tokens in one step. The default is 512 on a CPU, 2048 on a GPU, or what fits."
    )
    enable_prefix_caching: bool = option(True, SWITCH, "Reuse the cache of prompts that begin alike.")
    max_logprobs: int = option(-1, whole(-1), "The most logprobs that a request may ask for a token. -1 is no limit.")

    gpu_memory_utilization: float = option(
        0.9, real(0, 1, above=True), "A ceiling, as a share of the device's memory, which is RAM on a CPU."
    )
    max_memory: int | None = option(None, SIZE, "A ceiling on the peak resident memory of one rank's process.")
    kv_cache_memory_bytes: int | None = option(None, SIZE, "The size of the cache, in place of the planned one.")

    def __post_init__(self) -> None:
        check_options(self, ConfigError)

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name != "hf_token"}
        return f"EngineConfig({shown})"

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "EngineConfig":
        """Takes our options, and those of other tools as far as they can be honoured."""
        own = {field.name for field in dataclasses.fields(cls)}
        for name in options:
            if name not in own and name not in ENGINE_OPTIONS:
                raise UnknownOptionError.among(name, [*own, *ENGINE_OPTIONS], "an engine option")
        return cls(**translate(options))
