"""Before any data moves, ranks tell each other what they called. So a disagreement is an error on all, not a hang."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from abreast.core.errors import CollectiveError
from abreast.distributed.transport import HostTransport, name_ranks
from abreast.distributed.values import Form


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
        shape = self.form and list(self.form.shape)
        if self.name == "all_gather" and shape:
            axis = self.options["axis"] % len(shape)
            return self.name, self.members, axis, self.form and self.form.dtype, shape[:axis] + shape[axis + 1 :]
        return self.name, self.members, {} if self.name == "subgroup" else self.options


class OutOfStep(CollectiveError):
    """Ranks met in different groups. Some may not know it, and their messages can no longer be told apart."""


def announce(transport: HostTransport, call: Call) -> list[Call]:
    """Every rank's call, once they are known to fit together."""
    text = np.frombuffer(json.dumps(dataclasses.asdict(call), default=repr).encode(), np.uint8)
    lengths = transport.gather(np.array([len(text)], np.int64).view(np.uint8), [8] * transport.size)
    texts = transport.gather(text, [int(length.view(np.int64)[0]) for length in lengths])
    calls = [_parse(json.loads(each.tobytes())) for each in texts]
    if any(set(each.members) != set(call.members) for each in calls):
        raise OutOfStep(str(disagreement(transport, calls, "Every rank must call the same groups in the same order.")))
    if faults := {each.fault: None for each in calls if each.fault}:
        raise disagreement(transport, calls, " ".join(faults))
    if any(each.signature() != calls[0].signature() for each in calls):
        rule = "Every rank of a group must make the same calls, in the same order, with the same arguments."
        if all(each.name == "all_gather" and each.members == call.members for each in calls):
            rule = "all_gather needs one dtype and one axis, and sizes may differ on that axis alone."
        raise disagreement(transport, calls, rule)
    forms = {(each.form.dtype, each.form.shape) for each in calls if each.form}
    if call.name != "all_gather" and len(forms) > 1:
        raise disagreement(transport, calls, f"{call.name} needs the same shape and dtype on every rank.")
    return calls


def disagreement(transport: HostTransport, calls: list[Call], rule: str) -> CollectiveError:
    one_group = all(call.members == calls[0].members for call in calls)
    callers: dict[str, list[int]] = {}
    for rank, call in zip(transport.members, calls, strict=True):
        callers.setdefault(str(call) + ("" if one_group else f" on the group {call.members}"), []).append(rank)
    return CollectiveError(
        "; ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in callers.items()) + f". {rule}"
    )


def _parse(fields: dict[str, Any]) -> Call:
    if form := fields["form"]:
        fields["form"] = Form(form["dtype"], tuple(form["shape"]), form["itemsize"], form["place"])
    return Call(**fields)
