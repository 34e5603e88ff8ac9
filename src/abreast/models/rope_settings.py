"""RoPE's settings, with every spelling brought to one form."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.core.notices import notice
from abreast.models.settings import LAYER_TYPES
from abreast.options.kinds import MAPPING, list_of, real
from abreast.program import rope

Keys = tuple[str, ...]
_WIDEST_HEAD = 4096
_TRAINED = "original_max_position_embeddings"
_RAMP = "llama_4_scaling_beta"
_FACTORS = list_of(real(1e-30, 1e30), "a list of positive numbers")
_IGNORED = "finetuned", "max_position_embeddings", "mrope_section", "mrope_interleaved"
"""They change nothing. The three positions of M-RoPE are equal for text, so it is plain RoPE."""
PARTIAL: dict[str, Any] = {"partial_rotary_factor": ("partial_rotary_factor",)}
QUERY_RAMP: dict[str, Any] = {_RAMP: (_RAMP,)}


def rotation_and_context(
    config: ModelConfig, head_dim: int, layer_type: str | None = None, **outside: Keys
) -> tuple[rope.Rotation, int]:
    """A scaling stretches the context, as it does in vLLM.

    ``outside`` gives the top-level keys that may hold ``rope_theta``. A family that rotates part of a head adds
    ``PARTIAL``, and one whose queries grow with the position ``QUERY_RAMP``. Its default for the first key counts.
    """
    outside.setdefault("rope_theta", ("rope_theta",))
    scaling = ModelConfig(_rope_settings(config, layer_type, outside), f"the RoPE settings of {config.origin}")
    older_type = scaling.raw("type")
    kind = scaling.raw("rope_type") or older_type or "default"
    partial = "partial_rotary_factor" in outside and kind != "proportional"
    width = int(head_dim * scaling.number("partial_rotary_factor", 1)) if partial else head_dim
    if width % 2 or not 0 < width <= head_dim <= _WIDEST_HEAD:
        raise CheckpointError(
            f"{config.origin} implies a head_dim of {head_dim}, of which RoPE rotates {width} columns. Those must be "
            f"an even number within the head, and the head at most {_WIDEST_HEAD}. Fix it."
        )
    context = config.count("max_position_embeddings", 2048)
    theta = scaling.number("rope_theta", 1e4)
    trained = scaling.count(_TRAINED, config.count(_TRAINED, context))
    if kind in ("default", "mrope"):
        scaling.refuse("factor", 1)
        rotation = rope.linear(width, theta)
    elif kind == "linear":
        factor = scaling.number("factor")
        rotation, context = rope.linear(width, theta, factor), max(context, int(context * factor))
    elif kind == "llama3":
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        rotation = rope.llama3(width, theta, scaling.number("factor"), trained, low, high)
    elif kind == "proportional":
        turning = int(scaling.get("partial_rotary_factor", real(0, 1), 1) * width // 2)
        rotation = rope.proportional(width, theta, scaling.number("factor", 1), turning)
    elif kind in ("longrope", "su") or (kind == "yarn" and "long_factor" in scaling.stored):  # Phi-3's first names
        rotation = _longrope(scaling, width, theta, trained, context, config.max_model_len or context)
    elif kind == "yarn" and theta > 1:
        factor = scaling.number("factor", context / trained)
        slow, fast = scaling.number("beta_slow", 1), scaling.number("beta_fast", 32)
        gain, truncate = _yarn_gain(scaling, factor), scaling.flag("truncate", True)
        rotation = rope.yarn(width, theta, factor, trained, slow, fast, gain, truncate)
        context = max(context, int(trained * factor))
    else:
        raise CheckpointError(
            f"{config.origin} asks for the RoPE scaling {kind!r}, which is not supported. Use linear, llama3, "
            "longrope or yarn, or run without scaling: hf_overrides={'rope_scaling': None}."
        )
    if _RAMP in outside and (beta := scaling.get(_RAMP, real(0, 1e30), 0)):
        rotation = replace(rotation, ramp=(float(beta), trained))
    scaling.read.update(_IGNORED)
    for key, value in scaling.stored.items():
        if key not in scaling.read and value is not None and (key, value) != ("partial_rotary_factor", 1):
            raise CheckpointError(
                f"{key!r} in {scaling.origin} is not a setting of the {kind} RoPE, and may change the model's maths. "
                "If it does not, give rope_scaling without it in hf_overrides."
            )
    return rotation, min(context, 2**31 - 1)


def score_gain(config: ModelConfig) -> float:
    """What DeepSeek's YaRN multiplies the scale of the scores by."""
    scaling = ModelConfig(_rope_settings(config, None, {}), f"the RoPE settings of {config.origin}")
    if not scaling.raw("mscale_all_dim") or (scaling.raw("rope_type") or scaling.raw("type")) in (None, "default"):
        return 1.0
    return (1 + 0.1 * math.log(max(scaling.number("factor"), 1)) * scaling.number("mscale_all_dim")) ** 2


def _rope_settings(config: ModelConfig, layer_type: str | None, outside: Mapping[str, Keys]) -> dict[str, Any]:
    """An override wins in any spelling. One of the scaling keeps the stored settings that may also be ``outside``."""
    kept = {name: config.defaults.get(keys[0]) for name, keys in outside.items()}
    scaling: dict[str, Any] = config.defaults.get("rope_parameters", {})
    for layer in (config.stored, config.overrides):
        new, old = (_section(config, layer, key, layer_type) for key in ("rope_parameters", "rope_scaling"))
        if "rope_parameters" in layer or "rope_scaling" in layer:
            scaling = old or new
        for name, keys in outside.items():
            config.read.update(keys)
            spellings = old.get(name), new.get(name), *map(layer.get, keys), kept[name]
            kept[name] = next((value for value in spellings if value is not None), None)
    return scaling | {name: value for name, value in kept.items() if value is not None}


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
    if not scaling.flag("apply_yarn_scaling", True):
        implied = 1.0
    scaling.refuse("extrapolation_factor", 1)
    return scaling.number("attention_factor", implied) * scaling.number("attn_factor", 1)


def _longrope(scaling: ModelConfig, width: int, theta: float, trained: int, context: int, used: int) -> rope.Rotation:
    """transformers changes factors once a sequence passes the trained length, which makes its cached keys stale.

    Here, as in vLLM, the context that is ``used`` chooses them once for all sequences.
    """
    short, long = (scaling.get(key, _FACTORS) for key in ("short_factor", "long_factor"))
    if not len(short) == len(long) == width // 2:
        raise CheckpointError(f"short_factor and long_factor in {scaling.origin} need {width // 2} numbers each.")
    stretch = max(scaling.number("factor", context / trained), 1)
    gain = scaling.number("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(max(trained, 2))))
    if used > trained and short != long:
        notice(
            f"this model's RoPE has other factors for contexts of over {trained} tokens, and all requests use those. "
            f"With max_model_len={trained} or less, they use the ones for short contexts."
        )
    return rope.longrope(width, theta, long if used > trained else short, gain)
