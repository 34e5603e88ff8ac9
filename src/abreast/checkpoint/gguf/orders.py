"""The orders in which llama.cpp's converter writes rows. Each gives, for a checkpoint's row, its row in the file."""

from collections.abc import Callable

import numpy as np

from abreast.checkpoint.gguf.metadata import Settings
from abreast.core.step import Array

Order = Callable[[Settings, int], Array]
"""From the model's settings, and the number of values along the axis."""


def _exchanged(count: int, outer: int, inner: int, run: int) -> Array:
    """The file has ``outer`` by ``inner`` runs of rows, where the checkpoint has ``inner`` by ``outer``."""
    return np.arange(count).reshape(-1, outer, inner, run).swapaxes(1, 2).ravel()


def rope_pairs(settings: Settings, count: int) -> Array:
    """The two rows of a head that RoPE turns together are neighbours in the file."""
    return _exchanged(count, settings["head_dim"] // 2, 2, 1)


def qkv_by_head(settings: Settings, count: int) -> Array:
    """The file has all queries, then all keys, then all values."""
    heads = settings["num_attention_heads"]
    return _exchanged(count, 3, heads, count // (3 * heads))


def alternating(settings: Settings, count: int) -> Array:
    """gpt-oss has the rows of its gate and its up projection in turn. The file has two tensors."""
    return _exchanged(count, 2, count // 2, 1)


def value_heads(settings: Settings, count: int) -> Array:
    """The file has the first value head of each key head, then the second of each, and so on."""
    keys, values = settings["linear_num_key_heads"], settings["linear_num_value_heads"]
    return _exchanged(count, values // keys, keys, count // values)


def value_heads_last(settings: Settings, count: int) -> Array:
    """The same behind queries and keys. Each channel of a convolution has a run of taps."""
    first = 2 * settings["linear_num_key_heads"] * settings["linear_key_head_dim"]
    first *= count // (first + settings["linear_num_value_heads"] * settings["linear_value_head_dim"])
    return np.concatenate([np.arange(first), first + value_heads(settings, count - first)])


def qkvz_by_key_head(settings: Settings, count: int) -> Array:
    """Qwen3-Next has these four for each key head. The file has all of each."""
    heads = settings["linear_num_key_heads"]
    keys = heads * settings["linear_key_head_dim"]
    return np.hstack(
        [it.reshape(heads, -1) for it in np.split(np.arange(count), [keys, 2 * keys, keys + count // 2])]
    ).ravel()
