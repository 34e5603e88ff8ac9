"""The LoRA adapters that the options name, and the room that a model keeps for them and for others."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from abreast.checkpoint import peft_weights
from abreast.checkpoint.gguf.files import is_gguf
from abreast.checkpoint.hub import HubRepo
from abreast.checkpoint.locate import locate
from abreast.checkpoint.mistaken_names import recognise
from abreast.checkpoint.peft_config import CONFIG, PeftConfig
from abreast.checkpoint.peft_weights import Base, PeftWeights
from abreast.core.errors import CheckpointError, brief
from abreast.core.notices import notice
from abreast.options.config import EngineConfig
from abreast.options.names import SHORT_NAMES
from abreast.program.adapters import AdapterRoom, adaptable
from abreast.program.program import Program
from abreast.weights.source import WeightSource

_USUAL_RANK = 16
_FEWEST_SLOTS, _MOST_SLOTS = 4, 16
"""Unless ``max_loras`` is given, there is a slot for each adapter that is named at the start, within these."""


@dataclass(frozen=True)
class Adapter:
    """It has been checked against the model. Two are equal if their contents are."""

    digest: bytes
    folder: Path = field(compare=False)
    stamp: str = field(compare=False)
    """Of its files, before they were read."""


@dataclass(frozen=True)
class Adapters:
    room: AdapterRoom | None = None
    """None for a model that takes no adapter."""
    base: Base | None = None
    default: Adapter | None = None
    """For the requests that name none."""
    named: Mapping[str, Adapter] = field(default_factory=dict)
    cached: int = 0
    """How many the caller's process keeps as they are stored, to fill slots from."""

    @property
    def host_bytes(self) -> int:
        """Of those in float32, and of one that is being read, with the copies that checking makes of a layer."""
        if self.room is None or self.base is None:
            return 0
        sizes = [4 * self.room.rank * sum(self.base.layers[name].layout) for name in self.room.layers]
        return (self.cached + 1) * sum(sizes) + 2 * max(sizes)


def find_adapter(path: str, config: EngineConfig) -> Path:
    """Its folder. One from the Hub is downloaded."""
    local = Path(os.path.expanduser(path))
    if os.path.isdir(local):
        return local.absolute()
    if mistake := recognise(path):
        raise CheckpointError(f"The adapter {mistake}.")
    if is_gguf(local):
        raise CheckpointError(
            f"The adapter {path} is in GGUF, which is not read. Use the PEFT folder that it was made from."
        )
    if os.path.exists(local):
        raise CheckpointError(f"The adapter {path} is a file. Give the folder that holds {CONFIG}.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path, re.ASCII):
        raise CheckpointError(
            f"There is no folder {local.absolute()}. Give a folder that holds {CONFIG}, or an adapter's Hub id."
        )
    place = locate(path, None, config)
    return place.settings(CONFIG) if isinstance(place, HubRepo) else place


def on_its_base(config: EngineConfig, folder: Path) -> EngineConfig:
    """For a ``model`` that is the adapter in this folder. A tokenizer that was saved with it wins over the base's."""
    settings = PeftConfig(folder)
    if config.lora_path:
        raise CheckpointError(f"{config.model} is an adapter already. With lora_path, give its base as the model.")
    if settings.base is None:
        raise CheckpointError(f"{settings.path} names no base. Give the base as the model, and this as lora_path.")
    beside = [place / settings.base for place in (folder, folder.parent) if not os.path.isdir(settings.base)]
    base = next((str(it) for it in beside if os.path.exists(it / "config.json")), settings.base)
    has_tokenizer = (folder / "tokenizer.json").exists() and not config.tokenizer_revision
    tokenizer = config.tokenizer or (str(folder) if has_tokenizer else None)
    return replace(config, model=base, revision=settings.base_revision, lora_path=str(folder), tokenizer=tokenizer)


def read_settings(config: EngineConfig) -> dict[str | None, tuple[PeftConfig, str]]:
    """With the stamps of their files, by name. ``lora_path`` has None. This comes before the base downloads."""
    paths = {None: config.lora_path} | {module.name: module.path for module in config.lora_modules or ()}
    folders = {name: find_adapter(path, config) for name, path in paths.items() if path}
    return {name: (PeftConfig(folder), peft_weights.stamp(folder)) for name, folder in folders.items()}


def check_adapter(settings: PeftConfig, base: Base, most_rank: int | None, model: str) -> PeftWeights:
    weights = peft_weights.match(settings, base)
    if most_rank is not None and weights.rank > most_rank:
        raise CheckpointError(
            f"The adapter in {settings.path.parent} has rank {weights.rank}, above max_lora_rank={most_rank}. "
            f"Start with max_lora_rank={weights.rank}."
        )
    weights.check_copies(base.source)
    if settings.unknown:
        notice(f"{settings.path} sets {brief(settings.unknown)}, which is not known here, and is ignored.")
    if settings.base and _stem(settings.base) not in _stem(SHORT_NAMES.get(model.lower(), model), whole=True):
        notice(f"the adapter in {settings.path.parent} names {settings.base} as its base, and runs on {model}.")
    return weights


def _stem(model: str, whole: bool = False) -> str:
    """What quantized copies and local folders usually keep of a model's name."""
    return re.sub(r"[^a-z0-9]", "", model.lower() if whole else Path(model.lower()).name)


def open_adapters(
    config: EngineConfig, settings: Mapping[str | None, tuple[PeftConfig, str]], program: Program, source: WeightSource
) -> Adapters:
    """With only ``lora_path``, the room is just what that adapter takes."""
    if not (config.enable_lora or settings):
        return Adapters()
    weights = {weight.name: weight.stored for weight in (*program.weights(), *program.on_demand)}
    base = Base(adaptable(program), weights, program.names, source)
    found = {name: check_adapter(own, base, config.max_lora_rank, config.model) for name, (own, _) in settings.items()}
    adapters = {
        name: Adapter(peft_weights.digest(found[name].read()), own.path.parent, stamp)
        for name, (own, stamp) in settings.items()
    }
    slots, layers, ranks = 1, [*found[None].pairs] if None in found else [], [it.rank for it in found.values()]
    if config.enable_lora:
        slots = config.max_loras or min(
            max(_FEWEST_SLOTS, len(found)), _MOST_SLOTS, config.max_cpu_loras or _MOST_SLOTS
        )
        layers, ranks = [*base.layers], [*ranks, config.max_lora_rank or _USUAL_RANK]
    room = AdapterRoom(slots, max(ranks), layers, precise=config.dtype == "float32")
    cached = (config.max_cpu_loras or slots * config.data_parallel_size) if config.enable_lora else slots
    return Adapters(room, base, adapters.get(None), {name: it for name, it in adapters.items() if name}, cached)
