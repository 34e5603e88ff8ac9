"""The sampling defaults of the commands, which are not those of the library or the server."""

from collections.abc import Mapping
from typing import Any

from abreast.api.sampling_params import SamplingParams


def reply_params(model_defaults: Mapping[str, Any], chosen: Mapping[str, Any]) -> SamplingParams:
    options = {"max_tokens": None, **model_defaults, **chosen}
    return SamplingParams(**options | {"temperature": temperature(model_defaults, chosen)})


def temperature(model_defaults: Mapping[str, Any], chosen: Mapping[str, Any]) -> Any:
    """Greedy unless a flag or the generation config asks for sampling, as in transformers."""
    options = {**model_defaults, **chosen}
    if model_defaults.get("temperature") == 0 and "temperature" not in chosen:  # only the user can ask for sampling
        return float(_asks_for_sampling(chosen))
    return options.get("temperature", float(_asks_for_sampling(options)))


def _asks_for_sampling(options: Mapping[str, Any]) -> bool:
    filters = ("top_p", "top_k", "min_p", "seed")
    return options.get("n", 1) != 1 or any(options.get(name) is not None for name in filters)
