"""Everything about a model that can be known without allocating it."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from abreast.checkpoint import bitsandbytes, old_files
from abreast.checkpoint.audit import audit
from abreast.checkpoint.dummy import DummyWeights
from abreast.checkpoint.generation import GenerationDefaults, read_generation_defaults
from abreast.checkpoint.hub import HubRepo
from abreast.checkpoint.locate import locate
from abreast.checkpoint.model_config import ModelConfig
from abreast.checkpoint.peft_config import is_adapter
from abreast.checkpoint.quantized.schemes import read_scheme
from abreast.checkpoint.tensors import choose_files
from abreast.core.errors import CheckpointError, ConfigError, NotAtHand
from abreast.core.notices import notice
from abreast.models import build_program
from abreast.options.config import EngineConfig
from abreast.program.program import Program
from abreast.program.shard import most_ranks
from abreast.runner.adapters import Adapters, on_its_base, open_adapters, read_settings
from abreast.runner.quantize import bits_at_load, quantized
from abreast.system.files import read_json
from abreast.text.tokenizer import Tokenizer
from abreast.weights.source import WeightSource

_STORED_TYPES = {"float16": "f16", "float32": "f32"}


@dataclass(frozen=True)
class Model:
    folder: Path
    program: Program
    source: WeightSource
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    name: str = ""
    """The ``model`` option; or if that is an adapter, the base that it names."""
    adapters: Adapters = field(default_factory=Adapters)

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
    return replace(model, name=config.model, adapters=open_adapters(config, settings, model.program, model.source))


def _open_base(config: EngineConfig, for_chat: bool, fetch: bool) -> Model:
    """The small files are judged first, so that a model that cannot work is refused before its weights download."""
    place = locate(config.model, config.revision, config)
    own_tokenizer = not (config.skip_tokenizer_init or config.tokenizer or config.tokenizer_revision)
    folder = _settings(place, "config.json", *(["tokenizer.json"] if own_tokenizer else []))
    if is_adapter(os.listdir(folder)):
        raise _IsAdapter(folder)
    settings = _read_config(folder, config)
    settings.max_model_len = config.max_model_len
    program = build_program(settings)
    if config.tensor_parallel_size > (most := most_ranks(program)):
        raise ConfigError(
            f"tensor_parallel_size is {config.tensor_parallel_size}, but each rank needs a query head of its own and "
            f"a part of every layer. Any size from 1 to {most} works for this model."
        )
    defaults = read_generation_defaults(folder, settings, config)
    stored_type = _STORED_TYPES.get(str(settings.raw("dtype") or settings.raw("torch_dtype")), "bf16")
    scheme = None if bitsandbytes.is_left_over(folder, settings) else read_scheme(folder, settings)
    bits = bits_at_load(config, scheme)
    settings.check_overrides()

    tokenizer, faults = None, []
    try:
        tokenizer = open_tokenizer(config, folder if own_tokenizer else None, for_chat)
    except CheckpointError as error:
        if isinstance(place, HubRepo) or config.load_format == "dummy":
            raise
        faults.append(str(error))
    if config.load_format == "dummy":
        dummy = DummyWeights(stored_type, program.names.ties)
        return Model(folder, program, quantized(program, dummy, bits), tokenizer, defaults)
    if isinstance(place, HubRepo):
        place.fetch_weights(folder, fetch)
    try:
        wanted = (*program.weights(), *program.on_demand)
        stored = audit(_weights_folder(folder, fetch), wanted, program.names, scheme)
        stored.origin = str(folder)
        source = quantized(program, stored, bits)
    except CheckpointError as error:
        if isinstance(error, NotAtHand) and not faults:
            raise
        faults.append(str(error))
    if faults:
        raise CheckpointError(" ".join(faults))
    return Model(folder, program, source, tokenizer, defaults)


def _weights_folder(folder: Path, convert: bool) -> Path:
    present = os.listdir(folder)
    if choose_files(folder, present):
        return folder
    if names := old_files.bin_files(folder, present):
        return old_files.converted_weights(folder, names, convert)
    old_files.refuse_other_layouts(folder, present)
    return folder


def _settings(place: Path | HubRepo, *needed: str) -> Path:
    return place if isinstance(place, Path) else place.settings(*needed)


def _read_config(folder: Path, config: EngineConfig) -> ModelConfig:
    path = folder / "config.json"
    if not path.exists() and not path.is_symlink():
        old_files.refuse_other_layouts(folder, os.listdir(folder))
        below = sorted(folder.glob("*/config.json")) or sorted(folder.glob("snapshots/*/config.json"))
        hint = f" Did you mean {below[0].parent}?" if below else ""
        raise CheckpointError(
            f"{folder} holds no config.json. Give the folder of a model in the Hugging Face format.{hint}"
        )
    return ModelConfig.flattened(read_json(path), path, config.hf_overrides)


def open_tokenizer(config: EngineConfig, folder: Path | None, for_chat: bool) -> Tokenizer | None:
    if config.skip_tokenizer_init:
        if for_chat:
            raise ConfigError("Chat needs a tokenizer. Leave out skip_tokenizer_init.")
        return None
    if folder is None:
        place = locate(config.tokenizer or config.model, config.tokenizer_revision, config)
        folder = _settings(place, "tokenizer.json")
    present = os.listdir(folder)
    old = () if "tokenizer.json" in present else old_files.tokenizer_files(present)
    tokenizer = Tokenizer(folder, config.chat_template, old_files.converted_tokenizer(folder, old) if old else None)
    if fault := tokenizer.templates.fault:
        if for_chat:
            raise ConfigError(f"{fault} To continue plain text, use `abreast generate`.")
        notice(f"plain prompts work, but chat does not. {fault}")
    return tokenizer
