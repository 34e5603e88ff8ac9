"""Everything about a model that can be known without allocating it."""

import functools
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from abreast.checkpoint.base import Checkpoint
from abreast.checkpoint.dummy import DummyWeights
from abreast.checkpoint.find import find_checkpoint
from abreast.checkpoint.generation import GenerationDefaults, read_generation_defaults
from abreast.checkpoint.gguf.checkpoint import GgufCheckpoint
from abreast.checkpoint.peft_config import is_adapter
from abreast.core.errors import CheckpointError, ConfigError, WeightsNotReady
from abreast.core.notices import notice
from abreast.options.config import EngineConfig
from abreast.program.kv_dtype import check_kv_cache_dtype, with_kv_cache_dtype
from abreast.program.program import Program
from abreast.runner.adapters import Adapters, on_its_base, open_adapters, read_settings
from abreast.runner.pooler import Pooler, Task, program_and_pooler
from abreast.runner.quantize import bits_at_load, quantized
from abreast.runner.ranks.shares import check_sizes
from abreast.text.tokenizer import Tokenizer
from abreast.weights.source import WeightSource

_STORED_TYPES = {"float16": "f16", "float32": "f32"}
DOES = {"generate": "generates text", "embed": "makes embeddings", "rerank": "reranks documents"}
_MODEL_FOR = {"generate": "a chat model", "embed": "an embedding model", "rerank": "a cross-encoder or a reranker"}


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    program: Program
    source: WeightSource
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    name: str = ""
    """The ``model`` option; or if that is an adapter, the base that it names."""
    adapters: Adapters = field(default_factory=Adapters)
    pooler: Pooler | None = None
    """None for a model that generates."""
    family: str = ""
    """The ``model_type`` of its config."""

    @property
    def task(self) -> Task:
        return self.pooler.task if self.pooler else "generate"

    @property
    def embedding_size(self) -> int:
        """The length of a whole embedding: 1 for a reranker, and 0 for a model that generates."""
        return self.pooler.size if self.pooler else 0

    def unfit_for(self, task: Task) -> str | None:
        """Why it cannot do that, and what to do."""
        if task == self.task:
            return None
        other = "" if self.program.is_encoder else f" If it was trained for that too, start it with task={task!r}."
        return f"{self.name} {DOES[self.task]}, and cannot {task}. Use {_MODEL_FOR[task]}.{other}"

    @property
    def folder(self) -> Path:
        """Of a model in the Hugging Face format, for transformers to load."""
        if not self.checkpoint.path.is_dir():
            raise ConfigError(f"{self.checkpoint.path} is a GGUF file. transformers needs the model's own folder.")
        return self.checkpoint.path

    @property
    def sampleable(self) -> int:
        """The real tokens. An embedding is often padded past the tokenizer's last id."""
        width = self.program.logits.width
        return width if self.tokenizer is None else min(width, len(self.tokenizer))

    @property
    def eos(self) -> frozenset[int]:
        """Every id that the config, the generation config or the tokenizer calls an end."""
        ids = {*self.defaults.eos, *(() if self.tokenizer is None else self.tokenizer.end_ids)}
        return frozenset(token for token in ids if token is not None and 0 <= token < self.sampleable)

    @property
    def special(self) -> frozenset[int]:
        return self.eos.union(() if self.tokenizer is None else self.tokenizer.all_special_ids)


class _IsAdapter(Exception):
    """With its folder."""


def open_model(config: EngineConfig, for_chat: bool = False, fetch: bool = True) -> Model:
    """With its LoRA adapters. If ``model`` is an adapter, this is its base, on which all requests run with it."""
    settings = read_settings(config)
    try:
        model = _open_base(config, for_chat, fetch)
    except _IsAdapter as found:
        settings = read_settings(config := on_its_base(config, found.args[0]))
        about = f"The adapter names {config.model} as its base."
        fix = f"To choose the base, give that as the model, and {config.lora_path} as lora_path."
        try:
            model = _open_base(config, for_chat, fetch)
        except _IsAdapter:
            raise CheckpointError(f"{about} That is an adapter too. {fix}") from None
        except CheckpointError as error:
            raise type(error)(f"{about} {error} {fix}") from None
    program = with_kv_cache_dtype(model.program, model.source, config.kv_cache_dtype)
    if config.kv_cache_dtype != "auto" and not program.caches:
        notice("kv_cache_dtype has no effect: this model has no KV cache.")
    model = replace(model, name=config.model, program=program)
    if for_chat and (unfit := model.unfit_for("generate")):
        raise ConfigError(unfit)
    return replace(model, adapters=open_adapters(config, settings, model.program, model.source))


def _open_base(config: EngineConfig, for_chat: bool, fetch: bool) -> Model:
    needed = "config.json", *(["tokenizer.json"] if _has_own_tokenizer(config) else [])
    checkpoint = find_checkpoint(config.model, config.revision, config, *needed, fetch=fetch)
    if checkpoint.path.is_dir() and is_adapter(os.listdir(checkpoint.path)):
        raise _IsAdapter(checkpoint.path)
    if config.load_format == "safetensors" and isinstance(checkpoint, GgufCheckpoint):
        raise ConfigError(
            f"load_format is 'safetensors', and {config.model} is in the GGUF format. Leave out load_format, or name "
            "the model's safetensors folder or Hub id."
        )
    return _open_checkpoint(checkpoint, config, for_chat, fetch)


def _has_own_tokenizer(config: EngineConfig) -> bool:
    return not (config.skip_tokenizer_init or config.tokenizer or config.tokenizer_revision)


def _open_checkpoint(checkpoint: Checkpoint, config: EngineConfig, for_chat: bool, fetch: bool) -> Model:
    """The settings are judged first, so that a model that cannot work is refused before its weights download."""
    settings = checkpoint.config(config.hf_overrides)
    settings.max_model_len = config.max_model_len
    own = functools.cache(lambda: _read_tokenizer(config, checkpoint if _has_own_tokenizer(config) else None))
    program, pooler = program_and_pooler(checkpoint, settings, config, own)
    check_sizes(config, program)
    check_kv_cache_dtype(program, config.kv_cache_dtype)
    family = str(settings.raw("model_type"))
    defaults = read_generation_defaults(checkpoint, settings, config)
    stored_type = _STORED_TYPES.get(str(settings.raw("dtype") or settings.raw("torch_dtype")), "bf16")
    bits = bits_at_load(config, checkpoint.quantization(settings))
    settings.check_overrides()

    tokenizer, faults = None, []
    try:
        if pooler is None:
            tokenizer = open_tokenizer(config, checkpoint if _has_own_tokenizer(config) else None, for_chat)
        elif (tokenizer := None if config.skip_tokenizer_init else own()) and pooler.files.lower_case:
            tokenizer.lower_case()
    except CheckpointError as error:
        if checkpoint.is_remote or config.load_format == "dummy":
            raise
        faults.append(str(error))
    if config.load_format == "dummy":
        dummy = DummyWeights(stored_type, program.names.ties)
        return Model(
            checkpoint, program, quantized(program, dummy, bits), tokenizer, defaults, pooler=pooler, family=family
        )
    wanted = (*program.weights(), *program.on_demand)
    if (fetched := checkpoint.fetch(settings, wanted, program.names, fetch)) is not checkpoint:
        return _open_checkpoint(fetched, config, for_chat, fetch)
    try:
        source = quantized(program, checkpoint.weights(settings, wanted, program.names, fetch), bits)
    except CheckpointError as error:
        if isinstance(error, WeightsNotReady) and not faults:
            raise
        faults.append(str(error))
    if faults:
        raise CheckpointError(" ".join(faults))
    return Model(checkpoint, program, source, tokenizer, defaults, pooler=pooler, family=family)


def _read_tokenizer(config: EngineConfig, checkpoint: Checkpoint | None) -> Tokenizer:
    if checkpoint is None:
        name = config.tokenizer or config.model
        checkpoint = find_checkpoint(name, config.tokenizer_revision, config, "tokenizer.json")
    return Tokenizer(checkpoint.path, config.chat_template, checkpoint.tokenizer())


def open_tokenizer(config: EngineConfig, checkpoint: Checkpoint | None, for_chat: bool) -> Tokenizer | None:
    if config.skip_tokenizer_init:
        if for_chat:
            raise ConfigError("Chat needs a tokenizer. Leave out skip_tokenizer_init.")
        return None
    tokenizer = _read_tokenizer(config, checkpoint)
    if fault := tokenizer.templates.fault:
        if for_chat:
            raise ConfigError(f"{fault} To continue plain text, use `abreast generate`.")
        notice(f"plain prompts work, but chat does not. {fault}")
    return tokenizer
