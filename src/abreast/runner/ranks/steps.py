"""A step or an adapter as a message. The types of its arrays are fixed here, and never taken from the sender."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from abreast.core.step import EDIT, PICK, Array, Step
from abreast.runner.ranks.channel import Message
from abreast.weights.adapter import Factors, Layers
from abreast.weights.source import STORAGE

_TYPES = {"picks": PICK, "edits": EDIT}
_FIELDS = [(name, _TYPES.get(name, np.dtype(np.int32))) for name in Step.__dataclass_fields__]
_ADAPTER_BYTES = 1 << 20


def as_blob(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def pack(step: Step) -> tuple[dict[str, Any], list[memoryview]]:
    arrays = [getattr(step, name) for name, _ in _FIELDS]
    return {"shapes": [array.shape for array in arrays]}, [as_blob(array) for array in arrays]


def without_picks(step: Step) -> Step:
    """For the stages that make no logits."""
    return replace(step, picks=step.picks[:0], edits=step.edits[:0], masks=step.masks[:0])


def unpack(message: Message) -> Step:
    parts = zip(_FIELDS, message.fields["shapes"], message.blobs, strict=True)
    return Step(*(np.ndarray(shape, dtype, blob) for (_, dtype), shape, blob in parts))


def pack_adapter(slot: int, layers: Layers) -> Iterator[tuple[dict[str, Any], list[memoryview]]]:
    """A few layers in each message, so that a rank never holds all of it besides its slots."""
    names, described, blobs = {dtype: name for name, dtype in STORAGE.items()}, {}, list[memoryview]()
    for place, (name, factors) in enumerate(layers.items(), 1):
        described[name] = factors and (factors.scale, [(it.shape, names[it.dtype]) for it in factors[:2]])
        blobs += map(as_blob, factors[:2] if factors else ())
        if place == len(layers) or sum(map(len, blobs)) > _ADAPTER_BYTES:
            yield {"slot": slot, "layers": described}, blobs
            described, blobs = {}, []


def unpack_adapter(message: Message) -> tuple[int, Layers]:
    blobs = iter(message.blobs)

    def factors(scale: float, arrays: list[Any]) -> Factors:
        down, up = (np.ndarray(shape, STORAGE[dtype], next(blobs)) for shape, dtype in arrays)
        return Factors(down, up, scale)

    return message.fields["slot"], {name: own and factors(*own) for name, own in message.fields["layers"].items()}
