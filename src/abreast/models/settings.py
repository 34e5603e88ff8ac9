"""Settings that several families share, with every spelling of each brought to one form."""

import math
from collections.abc import Mapping
from typing import Any

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.options.kinds import MAPPING, choice, list_of, whole
from abreast.program import rope
from abreast.program.ops import Function

MOST_LAYERS = 4096
_WIDEST_HEAD = 4096
_MOST_EXPERTS = 1024
_FUNCTIONS = choice(
    "silu",
    "gelu",
    "gelu_tanh",
    "relu",
    swish="silu",
    gelu_new="gelu_tanh",
    gelu_fast="gelu_tanh",
    gelu_pytorch_tanh="gelu_tanh",
)
_LAYER_TYPES = list_of(choice("full_attention", "sliding_attention"), "a list of full_attention and sliding_attention")

# Settings of kindred architectures, which turn up under a borrowed model_type, with the values that do nothing.
_OTHER_MATHS: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "is_causal": (True,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": (),
    "partial_rotary_factor": (1,),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "rotary_pct": (1,),
    "scale_depth": (),
    "scale_emb": (1,),
    "use_bidirectional_attention": (False,),
}


def refuse_unknown_maths(config: ModelConfig) -> None:
    for key, neutral in _OTHER_MATHS.items():
        config.refuse(key, *neutral)


def activation(config: ModelConfig, key: str, default: Function) -> Function:
    function: Function = config.get(key, _FUNCTIONS, default)
    return function


def quotient(config: ModelConfig, name: str, value: int, by_name: str, by: int) -> int:
    if value % by:
        raise CheckpointError(f"In {config.origin}, {name} ({value}) is no multiple of {by_name} ({by}). Mend it.")
    return value // by


def qwen_windows(config: ModelConfig) -> list[int | None]:
    """Each layer's sliding window."""
    layers = config.count("num_hidden_layers", most=MOST_LAYERS)
    size = config.get("sliding_window", whole(0), 4096)
    first = config.get("max_window_layers", whole(0), 28)
    kinds = config.get("layer_types", _LAYER_TYPES, [])
    if not config.flag("use_sliding_window", False) or not size:
        return [None] * layers
    sliding = [kinds[layer] == "sliding_attention" if layer < len(kinds) else layer >= first for layer in range(layers)]
    return [size if slides else None for slides in sliding]


def one_window(config: ModelConfig, default: int | None) -> list[int | None]:
    """The same for every layer. A null is no window, where a missing key is the default."""
    given = "sliding_window" in {**config.stored, **config.overrides}
    size = config.get("sliding_window", whole(0), None if given else default) or None
    layers = config.count("num_hidden_layers", most=MOST_LAYERS)
    if size and "full_attention" in config.get("layer_types", _LAYER_TYPES, []):
        config.refuse("layer_types")
    return [size] * layers


def expert_counts(config: ModelConfig, default: int, default_top: int) -> tuple[int, int]:
    """How many a layer has, and how many each token takes."""
    count = config.count("num_local_experts", config.count("num_experts", default, _MOST_EXPERTS), _MOST_EXPERTS)
    return count, config.count("num_experts_per_tok", min(default_top, count), count)


def rotation_and_context(
    config: ModelConfig, head_dim: int, default_context: int, default_theta: float
) -> tuple[rope.Rotation, int]:
    """A scaling stretches the context, as it does in vLLM."""
    if head_dim % 2 or head_dim > _WIDEST_HEAD:
        raise CheckpointError(
            f"{config.origin} implies a head_dim of {head_dim}, which must be even and at most {_WIDEST_HEAD}. Mend it."
        )
    context = config.count("max_position_embeddings", default_context)
    scaling = ModelConfig(_rope_settings(config), f"the RoPE settings of {config.origin}")
    theta = scaling.number("rope_theta", default_theta)
    older_type = scaling.raw("type")
    kind = scaling.raw("rope_type") or older_type or "default"
    trained = scaling.count(
        "original_max_position_embeddings", config.count("original_max_position_embeddings", context)
    )
    if kind == "default":
        scaling.refuse("factor", 1)
        rotation = rope.linear(head_dim, theta)
    elif kind == "linear":
        factor = scaling.number("factor")
        rotation, context = rope.linear(head_dim, theta, factor), max(context, int(context * factor))
    elif kind == "llama3":
        low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
        rotation = rope.llama3(head_dim, theta, scaling.number("factor"), trained, low, high)
    elif kind == "yarn" and theta > 1:
        factor = scaling.number("factor", context / trained)
        slow, fast = scaling.number("beta_slow", 1), scaling.number("beta_fast", 32)
        gain, truncate = _yarn_gain(scaling, factor), scaling.flag("truncate", True)
        rotation = rope.yarn(head_dim, theta, factor, trained, slow, fast, gain, truncate)
        context = max(context, int(trained * factor))
    else:
        raise CheckpointError(
            f"{config.origin} asks for the RoPE scaling {kind!r}, which is not supported. Use linear, llama3 or "
            "yarn, or run without scaling: hf_overrides={'rope_scaling': None}."
        )
    scaling.raw("finetuned")  # a remark that the first YaRN checkpoints carry
    for key in scaling.unread():
        if (key, scaling.raw(key)) != ("partial_rotary_factor", 1):
            raise CheckpointError(
                f"{key!r} in {scaling.origin} is not a setting of the {kind} RoPE, and may change the model's maths. "
                "If it does not, give rope_scaling without it in hf_overrides."
            )
    return rotation, min(context, 2**31 - 1)


def _rope_settings(config: ModelConfig) -> dict[str, Any]:
    """Theta may be outside or inside, and the rest under either of two names. An override wins in any spelling."""
    theta = None
    scaling: dict[str, Any] = {}
    for layer in (config.stored, config.overrides):
        new, old = (_section(config, layer, key) for key in ("rope_parameters", "rope_scaling"))
        if "rope_parameters" in layer or "rope_scaling" in layer:
            scaling = old or new
        spellings = (old.get("rope_theta"), new.get("rope_theta"), layer.get("rope_theta"), theta)
        theta = next((value for value in spellings if value is not None), None)
    config.raw("rope_theta")
    return {**scaling, "rope_theta": theta}


def _section(config: ModelConfig, layer: Mapping[str, Any], key: str) -> dict[str, Any]:
    config.raw(key)
    return dict(MAPPING.check(f"{key} in {config.origin}", layer.get(key) or {}, CheckpointError))


def _yarn_gain(scaling: ModelConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = scaling.raw("mscale"), scaling.raw("mscale_all_dim")
    if above and below:
        implied = (1 + growth * scaling.number("mscale")) / (1 + growth * scaling.number("mscale_all_dim"))
    else:
        implied = 1 + growth
    return scaling.number("attention_factor", implied)
