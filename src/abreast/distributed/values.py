"""NumPy arrays and torch tensors as flat bytes, and back."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Form:
    """What a value is, without its contents."""

    dtype: str
    shape: tuple[int, ...]
    itemsize: int
    place: str
    """numpy, or the type of a torch device."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def plain(value: Any) -> Any:
    """A dense tensor or an array of numbers. Raises ValueError or TypeError for anything else."""
    if is_tensor(value):
        return value.detach().to_dense().resolve_conj().resolve_neg()
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{type(value).__name__} of {array.dtype}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def form_of(value: Any) -> Form:
    if is_tensor(value):
        name = str(value.dtype).removeprefix("torch.")
        return Form(name, tuple(value.shape), value.element_size(), value.device.type)
    return Form(value.dtype.name, value.shape, value.itemsize, "numpy")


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
