"""What ranks exchange in a collective: first a description of each one's call, and then their values as flat bytes."""

import contextlib
import dataclasses
import json
import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from abreast.core.errors import CollectiveError, brief
from abreast.distributed.transport import HostTransport, name_ranks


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


@dataclass(frozen=True)
class Call:
    name: str
    members: list[int]
    options: dict[str, Any]
    form: Form | None = None
    fault: str | None = None
    """Why this rank's own arguments cannot work."""

    def __str__(self) -> str:
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        return f"{self.name}({', '.join([str(self.form), *options] if self.form else options)})"

    def signature(self) -> Any:
        """What must be the same on all ranks."""
        shape = self.form and self.form.shape
        if self.name == "all_gather" and shape:
            axis = self.options["axis"] % len(shape)
            return self.name, self.members, axis, self.form and self.form.dtype, shape[:axis] + shape[axis + 1 :]
        return self.name, self.members, {} if self.name == "subgroup" else self.options


class OutOfStep(CollectiveError):
    """Ranks met in different groups. Some may not know it, and their messages can no longer be told apart."""


def announce(transport: HostTransport, call: Call) -> list[Call]:
    """Exchanges the calls before any data moves, so that a disagreement is an error on all ranks and not a hang."""
    text = np.frombuffer(json.dumps(dataclasses.asdict(call), default=repr).encode(), np.uint8)
    lengths = transport.gather(np.array([len(text)], np.int64).view(np.uint8), [8] * transport.size)
    texts = transport.gather(text, [int(length.view(np.int64)[0]) for length in lengths])
    parsed = [json.loads(each.tobytes()) for each in texts]
    calls = [Call(**fields | {"form": fields["form"] and Form(**fields["form"])}) for fields in parsed]
    if any(set(each.members) != set(call.members) for each in calls):
        raise OutOfStep(str(disagreement(transport, calls, "Every rank must call the same groups in the same order.")))
    if faults := {each.fault: None for each in calls if each.fault}:
        raise disagreement(transport, calls, " ".join(faults))
    if any(each.signature() != calls[0].signature() for each in calls):
        rule = "Every rank of a group must make the same calls, in the same order, with the same arguments."
        if all(each.name == "all_gather" and each.members == call.members for each in calls):
            rule = "all_gather needs one dtype and one axis, and sizes may differ on that axis alone."
        raise disagreement(transport, calls, rule)
    forms = {str(each.form) for each in calls if each.form}
    if call.name != "all_gather" and len(forms) > 1:
        raise disagreement(transport, calls, f"{call.name} needs the same shape and dtype on every rank.")
    return calls


def disagreement(transport: HostTransport, calls: list[Call], rule: str) -> CollectiveError:
    one_group = all(call.members == calls[0].members for call in calls)
    callers: dict[str, list[int]] = {}
    for rank, call in zip(transport.members, calls, strict=True):
        callers.setdefault(str(call) + ("" if one_group else f" on the group {call.members}"), []).append(rank)
    who = "; ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in callers.items())
    return CollectiveError(f"{who}. {rule}")
