"""Experts that a checkpoint stacks in one tensor, under the names that they have where each is stored by itself.

Most quantized checkpoints store them one by one, also of a model whose own checkpoint stacks them. So a family names
them one by one, and runs from either.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from abreast.checkpoint.tensors import Tensor

_PARTS = {
    "experts.gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "experts.gate_proj": (("gate_proj",), ("w1",)),
    "experts.up_proj": (("up_proj",), ("w3",)),
    "experts.down_proj": (("down_proj",), ("w2",)),
    "input_linear": (("gate_proj", "up_proj"),),
    "output_linear": (("down_proj",),),
}
"""The layers that lie one above the other in each expert's matrix, in each spelling. The last two are Granite's."""
_STACK = re.compile(rf"(.+\.)({'|'.join(map(re.escape, _PARTS))})(?:\.weight)?(_scale|_scale_inv)?")


def unstacked(tensors: Mapping[str, Tensor], wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    """A stack is taken apart if its first expert is ``wanted``. All other tensors stay as they are."""
    result: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        result |= _experts(name, tensor, wanted) or {name: tensor}
    return result


def _experts(name: str, stack: Tensor, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    if len(stack.shape) != 3 or not stack.size or not (match := _STACK.fullmatch(name)):
        return {}
    block, layer, suffix = match.groups("")
    parts = next((each for each in _PARTS[layer] if wanted(f"{block}experts.0.{each[0]}.weight")), None)
    count, rows, columns = stack.shape
    shared = bool(suffix) and rows == 1  # one scale for all of an expert's layers
    if parts is None or (rows % len(parts) and not shared):
        return {}
    layers = stack if shared else replace(stack, shape=(count * len(parts), rows // len(parts), columns))
    experts = {}
    for expert in range(count):
        for place, part in enumerate(parts):
            own = f"{block}experts.{expert}.{part}.weight{suffix}"
            experts[own] = replace(layers.item(expert if shared else expert * len(parts) + place), name=own)
    return experts
