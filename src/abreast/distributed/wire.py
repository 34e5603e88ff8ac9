"""The values of a collective, as descriptions and as flat bytes."""

import contextlib
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from abreast.core.errors import brief


@dataclass(frozen=True)
class Form:
    """What a value is, without its contents."""

    dtype: str
    shape: list[int]
    itemsize: int
    place: str
    """numpy, or the type of a torch device."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def device(self, gpu: str) -> str | None:
        """For a value of the same kind in a process that has this GPU. None stands for NumPy."""
        return {"numpy": None, "cpu": "cpu"}.get(self.place, gpu)

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def checked(value: Any) -> tuple[Any, str | None]:
    """A dense tensor or an array of numbers, or else the fault: a rank with a bad value must still tell the others."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if is_tensor(value):
            return value.detach().to_dense().resolve_conj().resolve_neg(), None
        if (array := np.asarray(value)).dtype.kind in "biufc":
            return array.astype(array.dtype.newbyteorder("="), copy=False), None
    return None, f"The value must be numbers, as a NumPy array or a torch tensor, not {brief(value)}."


def checked_each(values: Any, count: int) -> tuple[list[Any], str | None]:
    """One value for each rank: a list of them, or the rows of an array or a tensor."""
    listed = isinstance(values, list | tuple) or len(getattr(values, "shape", ())) > 0
    if not listed or len(values) != count:
        return [], f"values must be a list of {count}, one for each rank, not {brief(values)}."
    each, faults = zip(*map(checked, values), strict=True)
    return ([], fault) if (fault := next(filter(None, faults), None)) else (list(each), None)


def form_of(value: Any) -> Form:
    if is_tensor(value):
        name = str(value.dtype).removeprefix("torch.")
        return Form(name, list(value.shape), value.element_size(), value.device.type)
    return Form(value.dtype.name, list(value.shape), value.itemsize, "numpy")


def to_bytes(value: Any, on_gpu: bool) -> Any:
    if not is_tensor(value):
        return np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    import torch

    flat = value.new_empty(value.shape).copy_(value).view(-1).view(torch.uint8)  # with plain strides, even if 1 long
    return flat if on_gpu else flat.cpu().numpy()


def from_bytes(data: Any, form: Form, device: Any) -> Any:
    """An array if ``device`` is None."""
    if device is None:
        return data.view(form.dtype).reshape(form.shape)
    import torch

    out = torch.empty(form.shape, dtype=getattr(torch, form.dtype), device=device)
    if form.bytes:
        out.view(-1).view(torch.uint8).copy_(data if is_tensor(data) else torch.from_numpy(np.require(data, None, "W")))
    return out


def library(value: Any) -> Any:
    return sys.modules["torch"] if is_tensor(value) else np
