"""A step as a message. The types of its arrays are fixed here, and never taken from the sender."""

from typing import Any

import numpy as np

from abreast.core.step import EDIT, PICK, Array, Step
from abreast.runner.ranks.channel import Message

_TYPES = {"picks": PICK, "edits": EDIT}
_FIELDS = [(name, _TYPES.get(name, np.dtype(np.int32))) for name in Step.__dataclass_fields__]


def as_blob(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def pack(step: Step) -> tuple[dict[str, Any], list[memoryview]]:
    arrays = [getattr(step, name) for name, _ in _FIELDS]
    return {"shapes": [array.shape for array in arrays]}, [as_blob(array) for array in arrays]


def unpack(message: Message) -> Step:
    parts = zip(_FIELDS, message.fields["shapes"], message.blobs, strict=True)
    return Step(*(np.ndarray(shape, dtype, blob) for (_, dtype), shape, blob in parts))
