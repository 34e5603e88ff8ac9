"""The model's own sampling defaults and end-of-sequence tokens."""

from dataclasses import dataclass
from typing import Any

from abreast.api.sampling_params import SamplingParams
from abreast.checkpoint.base import Checkpoint
from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError, RequestError, UnknownOptionError
from abreast.options.config import EngineConfig
from abreast.options.kinds import INTEGER, list_of

_SAME_NAMES = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
_SAMPLING = {name: name for name in _SAME_NAMES} | {"max_new_tokens": "max_tokens"}
_IDS = list_of(INTEGER, "a token id or a list of them")


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]
    """Keywords for SamplingParams."""
    eos: frozenset[int]


def read_generation_defaults(checkpoint: Checkpoint, model: ModelConfig, config: EngineConfig) -> GenerationDefaults:
    (stored, path), overrides = checkpoint.generation_config(), config.override_generation_config or {}
    known = [*_SAMPLING, "do_sample", "eos_token_id"]
    for key in overrides.keys() - set(known):
        raise UnknownOptionError.among(key, known, "a key of override_generation_config")
    eos = model.get("eos_token_id", _IDS, []) + ModelConfig({**stored, **overrides}, path).get("eos_token_id", _IDS, [])

    sampling: dict[str, Any] = {}
    for layer in (stored if config.generation_config == "auto" else {}, overrides):
        sampling |= {ours: layer[theirs] for theirs, ours in _SAMPLING.items() if layer.get(theirs) is not None}
        if layer.get("do_sample") is False:
            sampling["temperature"] = 0.0
        elif layer.get("do_sample") is True and not sampling.get("temperature"):
            sampling["temperature"] = layer.get("temperature", 1.0)
    try:
        SamplingParams(**sampling)
    except RequestError as error:
        raise CheckpointError(f"In {path}, {error} Fix it, or set it in override_generation_config.") from None
    return GenerationDefaults(sampling, frozenset(eos))
