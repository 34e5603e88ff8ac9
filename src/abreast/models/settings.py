"""Settings that several families share, with every spelling of each brought to one form."""

from collections.abc import Callable
from typing import Any

from abreast.checkpoint.model_config import ModelConfig
from abreast.core.errors import CheckpointError
from abreast.options.kinds import choice, list_of, real, whole

LAYER_TYPES = "full_attention", "sliding_attention"
_MOST_LAYERS = 4096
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
_LAYER_TYPES = list_of(choice(*LAYER_TYPES), "a list of full_attention and sliding_attention")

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
    """Those that the family has not read."""
    for key, neutral in _OTHER_MATHS.items():
        if key not in config.read:
            config.refuse(key, *neutral)


def activation(config: ModelConfig, key: str, default: str) -> str:
    return str(config.get(key, _FUNCTIONS, default))


def quotient(config: ModelConfig, name: str, value: int, by_name: str, by: int) -> int:
    if value % by:
        raise CheckpointError(f"In {config.origin}, {name} ({value}) is no multiple of {by_name} ({by}). Mend it.")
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


def qwen_windows(config: ModelConfig) -> list[int | None]:
    size, first = config.get("sliding_window", whole(0), 4096), config.get("max_window_layers", whole(0), 28)
    window = size if config.flag("use_sliding_window", False) and size else None
    return [window if slides else None for slides in sliding_layers(config, lambda index: index >= first)]


def one_window(config: ModelConfig, default: int | None) -> int | None:
    """For a family in which transformers gives every layer the window, whatever ``layer_types`` says."""
    size = config.nullable("sliding_window", whole(0), default) or None
    if size and "full_attention" in config.get("layer_types", _LAYER_TYPES, []):
        config.refuse("layer_types")
    return size
