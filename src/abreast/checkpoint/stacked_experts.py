"""A checkpoint may stack the experts of a layer in one tensor. Programs name them one by one, so it is cut here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from abreast.checkpoint.tensors import Tensor

_STACK = re.compile(
    r"(?P<block>.*)\.(?:experts\.(?P<own>gate_up_proj|up_proj|down_proj)(?:\.weight)?"
    r"|(?P<granite>input|output)_linear\.weight)(?P<scales>_scale(?:_inv)?)?"
)
_GATE_AND_UP, _UP, _DOWN = (("gate_proj", "up_proj"), ("w1", "w3")), (("up_proj",),), (("down_proj",), ("w2",))
_LAYERS = {"gate_up_proj": _GATE_AND_UP, "up_proj": _UP, "down_proj": _DOWN, "input": _GATE_AND_UP, "output": _DOWN}
"""The names that a family may have for the layers in one expert's matrix, which lie one below the other."""


def unstacked(tensors: Mapping[str, Tensor], is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """A stack of experts by outputs by inputs, or of their FP8 scales, gives way to its parts if those are wanted."""
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        parts = _parts(tensor, is_wanted) if len(tensor.shape) == 3 and tensor.size else {}
        # A checkpoint with both forms keeps its stack, which the audit then reports as extra.
        result |= parts if parts and tensors.keys().isdisjoint(parts) else {name: tensor}
    return result


def _parts(stack: Tensor, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    if not (found := _STACK.fullmatch(stack.name)):
        return {}
    (count, rows, columns), prefix, suffix = stack.shape, f"{found['block']}.experts", found["scales"] or ""
    spellings = _LAYERS[found["own"] or found["granite"]]
    layers = next((it for it in spellings if is_wanted(f"{prefix}.{count - 1}.{it[0]}.weight")), ())
    one_scale = bool(suffix) and rows == 1  # for both layers
    if not layers or (rows % len(layers) and not one_scale):
        return {}
    names = [f"{prefix}.{expert}.{layer}.weight{suffix}" for expert in range(count) for layer in layers]
    if one_scale:
        return {name: replace(stack.item(index // len(layers)), name=name) for index, name in enumerate(names)}
    stack = replace(stack, shape=(len(names), rows // len(layers), columns))
    return {name: replace(stack.item(index), name=name) for index, name in enumerate(names)}
