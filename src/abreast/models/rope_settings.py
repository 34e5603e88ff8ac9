"""RoPE's settings, with every spelling brought to one form."""

import math
from collections.abc import Mapping
from typing import Any

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.models.settings import LAYER_TYPES
from abreast.options.kinds import MAPPING
from abreast.program import rope

Keys = tuple[str, ...]
_WIDEST_HEAD = 4096
_TRAINED = "original_max_position_embeddings"


def rotation_and_context(
    config: ModelConfig, head_dim: int, layer_type: str | None = None, **outside: Keys
) -> tuple[rope.Rotation, int]:
    """A scaling stretches the context, as it does in vLLM.

    ``outside`` gives the top-level keys that may hold ``rope_theta``, and ``partial_rotary_factor`` in a family that
    rotates part of a head. The family's default for the first key counts.
    """
    outside.setdefault("rope_theta", ("rope_theta",))
    scaling = ModelConfig(_rope_settings(config, layer_type, outside), f"the RoPE settings of {config.origin}")
    width = int(head_dim * scaling.number("partial_rotary_factor")) if "partial_rotary_factor" in outside else head_dim
    if width % 2 or not 0 < width <= head_dim <= _WIDEST_HEAD:
        raise CheckpointError(
            f"{config.origin} implies a head_dim of {head_dim}, of which RoPE rotates {width} columns. Those must be "
            f"an even number within the head, and the head at most {_WIDEST_HEAD}. Fix it."
        )
    context = config.count("max_position_embeddings", 2048)
    theta = scaling.number("rope_theta", 1e4)
    older_type = scaling.raw("type")
    kind = scaling.raw("rope_type") or older_type or "default"
    trained = scaling.count(_TRAINED, config.count(_TRAINED, context))
    if kind == "default":
        scaling.refuse("factor", 1)
        rotation = rope.linear(width, theta)
    elif kind == "linear":
        factor = scaling.number("factor")
        rotation, context = rope.linear(width, theta, factor), max(context, int(context * factor))
    elif kind == "llama3":
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        rotation = rope.llama3(width, theta, scaling.number("factor"), trained, low, high)
    elif kind == "yarn" and theta > 1:
        factor = scaling.number("factor", context / trained)
        slow, fast = scaling.number("beta_slow", 1), scaling.number("beta_fast", 32)
        gain, truncate = _yarn_gain(scaling, factor), scaling.flag("truncate", True)
        rotation = rope.yarn(width, theta, factor, trained, slow, fast, gain, truncate)
        context = max(context, int(trained * factor))
    else:
        raise CheckpointError(
            f"{config.origin} asks for the RoPE scaling {kind!r}, which is not supported. Use linear, llama3 or "
            "yarn, or run without scaling: hf_overrides={'rope_scaling': None}."
        )
    scaling.raw("finetuned")  # a remark that the first YaRN checkpoints carry
    for key, value in scaling.stored.items():
        if key not in scaling.read and value is not None and (key, value) != ("partial_rotary_factor", 1):
            raise CheckpointError(
                f"{key!r} in {scaling.origin} is not a setting of the {kind} RoPE, and may change the model's maths. "
                "If it does not, give rope_scaling without it in hf_overrides."
            )
    return rotation, min(context, 2**31 - 1)


def _rope_settings(config: ModelConfig, layer_type: str | None, outside: Mapping[str, Keys]) -> dict[str, Any]:
    """An override wins in any spelling. One of the scaling keeps the stored settings that may also be ``outside``."""
    kept = {name: config.defaults.get(keys[0]) for name, keys in outside.items()}
    scaling: dict[str, Any] = {}
    for layer in (config.stored, config.overrides):
        new, old = (_section(config, layer, key, layer_type) for key in ("rope_parameters", "rope_scaling"))
        if "rope_parameters" in layer or "rope_scaling" in layer:
            scaling = old or new
        for name, keys in outside.items():
            config.read.update(keys)
            spellings = old.get(name), new.get(name), *map(layer.get, keys), kept[name]
            kept[name] = next((value for value in spellings if value is not None), None)
    return scaling | kept


def _section(config: ModelConfig, layer: Mapping[str, Any], key: str, layer_type: str | None) -> dict[str, Any]:
    """Where types of layers have RoPEs of their own, settings that name no type are those of full attention."""
    config.raw(key)
    name = f"{key} in {config.origin}"
    section = dict(MAPPING.check(name, layer.get(key) or {}, CheckpointError))
    if layer_type and section.keys() & LAYER_TYPES:
        return dict(MAPPING.check(name, section.get(layer_type) or {}, CheckpointError))
    return {} if layer_type == "sliding_attention" else section


def _yarn_gain(scaling: ModelConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below, implied = scaling.raw("mscale"), scaling.raw("mscale_all_dim"), 1 + growth
    if above and below:
        implied = (1 + growth * scaling.number("mscale")) / (1 + growth * scaling.number("mscale_all_dim"))
    return scaling.number("attention_factor", implied)
