"""Plain data as bytes, with arrays and tensors in it. Unlike a pickle, reading it runs none of the sender's code.

The bytes are the length of a JSON text, that text, and then the contents of each array, tensor and bytes object.
"""

import dataclasses
import io
import json
from typing import Any

import numpy as np

from abreast.core.errors import brief
from abreast.core.step import Array
from abreast.distributed import wire

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_KINDS = "None, numbers, str, bytes, arrays and tensors, in lists, tuples, sets and dicts"


def encoded(value: Any) -> tuple[Array | None, str | None]:
    """The bytes, or else the fault. A subclass, such as a Counter, would arrive as something else, and is refused."""
    contents: list[bytes] = []

    def describe(each: Any) -> Any:
        kind = type(each)
        if each is None or kind in (bool, int, float, str):
            return each
        if kind in _COLLECTIONS.values():
            return [kind.__name__, [describe(item) for item in each]]
        if kind is dict:
            return ["dict", [[describe(key), describe(item)] for key, item in each.items()]]
        if kind is complex:
            return ["complex", [each.real, each.imag]]
        if kind is bytes:
            contents.append(each)
            return ["bytes", len(each)]
        if kind is np.ndarray or isinstance(each, np.generic) or wire.is_tensor(each):
            array, fault = wire.checked(each)
            if not fault:
                contents.append(wire.to_bytes(array, on_gpu=False).tobytes())
                return ["scalar" if isinstance(each, np.generic) else "array", dataclasses.asdict(wire.form_of(array))]
        raise TypeError(f"The object may hold {_KINDS}, but not the {kind.__name__} {brief(each)}. Convert it first.")

    try:
        text = json.dumps(describe(value)).encode()
    except (TypeError, ValueError) as error:
        return None, str(error)
    except RecursionError:
        return None, "The object holds itself, or is nested too deeply."
    return np.frombuffer(b"".join([len(text).to_bytes(8, "little"), text, *contents]), np.uint8), None


def decoded(data: Array, gpu: str) -> Any:
    """Tensors that were on a GPU go to this one."""
    stream = io.BytesIO(data.tobytes())

    def build(described: Any) -> Any:
        if not isinstance(described, list):
            return described
        kind, body = described
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(build, body))
        if kind == "dict":
            return {build(key): build(item) for key, item in body}
        if kind == "complex":
            return complex(*body)
        if kind == "bytes":
            return stream.read(body)
        form = wire.Form(**body)
        array = wire.from_bytes(np.frombuffer(bytearray(stream.read(form.bytes)), np.uint8), form, form.device(gpu))
        return array[()] if kind == "scalar" else array

    return build(json.loads(stream.read(int.from_bytes(stream.read(8), "little"))))
