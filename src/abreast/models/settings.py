"""Settings that several families share, with every spelling of each brought to one form."""

import operator
from collections.abc import Callable

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.options.kinds import choice, list_of, real, whole

LAYER_TYPES = "full_attention", "sliding_attention"
_MOST_LAYERS = 4096
_TANH_GELUS = dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_FUNCTIONS = choice("silu", "gelu", "gelu_tanh", "relu", "relu2", swish="silu", **_TANH_GELUS)
_LAYER_TYPES = list_of(choice(*LAYER_TYPES), "a list of full_attention and sliding_attention")

# Settings of related architectures, which turn up under a borrowed model_type, by the value that does nothing.
_OTHER_MATHS = (
    (None, ("attention_chunk_size", "attention_multiplier", "clip_qkv", "dual_chunk_attention_config")),
    (None, ("no_rope_layers", "query_pre_attn_scalar", "scale_depth")),
    (False, ("add_cross_attention", "alibi", "rope_interleaved", "use_bidirectional_attention")),
    (True, ("is_causal",)),
    (0, ("attn_logit_softcapping", "final_logit_softcapping")),
    (1, ("embedding_multiplier", "logit_scale", "logits_scaling", "residual_multiplier", "scale_emb")),
    (1, ("partial_rotary_factor", "rotary_pct")),
)


def refuse_unknown_maths(config: ModelConfig) -> None:
    """Those that the family has not read."""
    for neutral, keys in _OTHER_MATHS:
        for key in sorted(set(keys) - config.read):
            config.refuse(key, neutral)


def activation(config: ModelConfig, key: str, default: str) -> str:
    return str(config.get(key, _FUNCTIONS, default))


def quotient(config: ModelConfig, name: str, value: int, by_name: str, by: int) -> int:
    if value % by:
        raise CheckpointError(f"In {config.origin}, {name} ({value}) is no multiple of {by_name} ({by}). Fix it.")
    return value // by


def layer_count(config: ModelConfig, key: str = "num_hidden_layers") -> int:
    return config.count(key, most=_MOST_LAYERS)


def soft_cap(config: ModelConfig, key: str, default: float | None) -> float | None:
    return config.nullable(key, real(0, 1e30), default) or None


def sliding_layers(config: ModelConfig, usually: Callable[[int], bool]) -> list[bool]:
    """By ``layer_types``. For a layer that it does not list, the family's own rule decides from the index."""
    kinds = config.get("layer_types", _LAYER_TYPES, [])
    layers = range(layer_count(config))
    return [kinds[index] == "sliding_attention" if index < len(kinds) else usually(index) for index in layers]


def windows(config: ModelConfig, default: int, usually: Callable[[int], bool] = lambda _: True) -> list[int | None]:
    size = config.nullable("sliding_window", whole(0), default) or None
    return [size if slides else None for slides in sliding_layers(config, usually)]


def qwen_windows(config: ModelConfig, usually: Callable[[int, int], bool] = operator.ge) -> list[int | None]:
    """``usually`` says from a layer's index and ``max_window_layers`` whether it has the window."""
    size, bound = config.get("sliding_window", whole(0), 4096), config.get("max_window_layers", whole(0), 28)
    window = size if config.flag("use_sliding_window", False) and size else None
    return [window if slides else None for slides in sliding_layers(config, lambda index: usually(index, bound))]


def one_window(config: ModelConfig, default: int | None) -> int | None:
    """For a family in which transformers gives every layer the window, whatever ``layer_types`` says."""
    size = config.nullable("sliding_window", whole(0), default) or None
    if size and "full_attention" in config.get("layer_types", _LAYER_TYPES, []):
        config.refuse("layer_types")
    return size
