"""The models on the command line of ``abreast serve``, each with its names and options."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from abreast.core.errors import ConfigError, brief, did_you_mean
from abreast.core.notices import notice
from abreast.options.config import EngineConfig
from abreast.options.names import full_name
from abreast.server.settings import ServerConfig

_OF_ONE_MODEL = (
    *("tokenizer", "revision", "tokenizer_revision", "hf_overrides", "chat_template", "skip_tokenizer_init", "task"),
    *("quantization", "override_generation_config", "speculative_config", "kv_cache_memory_bytes", "lora_path"),
)
"""As flags, these describe the first model. So do the adapters, which only the first can have."""
_ADAPTERS = ("enable_lora", "lora_modules", "max_loras", "max_lora_rank", "max_cpu_loras")
_OF_ITS_REPLIES = ("served_model_name", "tool_call_parser", "reasoning_parser", "default_chat_template_kwargs")
_OF_ITS_ENGINE = (*_OF_ONE_MODEL, "model", "max_model_len", "max_num_seqs", "dtype", "load_format")


class ServedModel(NamedTuple):
    options: EngineConfig
    config: ServerConfig

    @property
    def names(self) -> Sequence[str]:
        return self.config.served_model_name or [self.options.model]


def served_models(options: EngineConfig, config: ServerConfig, others: Sequence[str]) -> list[ServedModel]:
    """Each of the ``others`` is a model, or a JSON object with a model and options of its own."""
    if others and (name := options.spread_by):
        raise ConfigError(f"Several models share one process, which rules out {name}. Run a server for each model.")
    served = [ServedModel(options, config)]
    shared = ServedModel(_without(options, *_OF_ONE_MODEL, *_ADAPTERS), _without(config, *_OF_ITS_REPLIES[:3]))
    for given in others:
        own = _own_options(given)
        replies = {name: own.pop(name) for name in _OF_ITS_REPLIES if name in own}
        added = ServedModel(dataclasses.replace(shared.options, **own), dataclasses.replace(shared.config, **replies))
        if given == added.options.model and any(_answers_to(earlier, given) for earlier in served):
            notice(f"{given} is named twice, and is served once.")
            continue
        if taken := sorted({name for earlier in served for name in earlier.names} & set(added.names)):
            raise ConfigError(
                f"Two models would answer to the same name, {taken[0]}. Leave out one, or name it apart: "
                f"""'{{"model": "{added.options.model}", "served_model_name": "other"}}'."""
            )
        served.append(added)
    for module in options.lora_modules or ():
        if any(module.name in it.names for it in served):
            raise ConfigError(f"--lora-modules has the name {module.name}, which is the model's own. Choose another.")
    return served


def _answers_to(model: ServedModel, name: str) -> bool:
    return not model.config.served_model_name and full_name(model.options.model) == full_name(name)


def _without(config: Any, *names: str) -> Any:
    return dataclasses.replace(config, **{it.name: it.default for it in dataclasses.fields(config) if it.name in names})


def _own_options(given: str) -> dict[str, Any]:
    if not given.lstrip().startswith("{"):
        return {"model": given}
    try:
        own = {name.replace("-", "_"): value for name, value in json.loads(given).items()}
    except ValueError:
        own = {}
    if "model" not in own:
        raise ConfigError(f"""{brief(given)} is no JSON object with a model. Give '{{"model": "NAME", ...}}'.""")
    for name in sorted(own.keys() - {*_OF_ITS_ENGINE, *_OF_ITS_REPLIES}):
        hint = did_you_mean(name, [*_OF_ITS_ENGINE, *_OF_ITS_REPLIES])
        raise ConfigError(
            f"{brief(name)} cannot be set for one of several models.{hint} If it is a flag, give it as one."
        )
    return own
