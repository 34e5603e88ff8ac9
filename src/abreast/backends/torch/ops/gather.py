"""The ops by which ranks exchange a value."""

from __future__ import annotations

from typing import TYPE_CHECKING

from abreast.backends.torch.ops.frame import Frame, kernel, torch
from abreast.distributed.transport import HostTransport
from abreast.program import ops

if TYPE_CHECKING:
    from torch import Tensor

_AT_ONCE = 1 << 20
"""The values of an all-reduce on the host that are gathered at a time, from all ranks together."""


@kernel(ops.Gather, lambda op, rows, _, itemsize: 3 * rows * sum(op.row_bytes(part, itemsize) for part in op.parts))
def _gather(frame: Frame, op: ops.Gather) -> Tensor:
    """Its scratch is the pieces, their padding, and the value that is made of them. Tensors on a GPU stay there."""
    x, transport = frame[op.x], frame.transport
    assert transport is not None
    piece = _compress(x) if op.compress else _bytes(x)
    sizes = [len(x) * op.row_bytes(part, x.element_size()) for part in op.parts]
    if isinstance(transport, HostTransport):
        pieces = [torch.from_numpy(each).to(x.device) for each in transport.gather(piece.cpu().numpy(), sizes, op.root)]
    else:
        pieces = transport.gather(piece, sizes, op.root)
    parts = [(_expand(each).to(x.dtype) if op.compress else each.view(x.dtype)).view(len(x), -1) for each in pieces]
    if not op.by:
        return torch.cat([x[:, :0], *(part[:, : len(own)] for part, own in zip(parts, op.parts, strict=False))], 1)
    out = parts[0]
    for part, own in zip(parts[1:], op.parts[1:], strict=True):
        out = torch.where(frame.ids(op.by)[:, None] >= own.start, part, out)
    return out


@kernel(ops.AllReduce)
def _all_reduce(frame: Frame, op: ops.AllReduce) -> Tensor:
    """On the host, every rank adds up all the terms, in float32 and in the order of the ranks."""
    x, transport = frame[op.x].contiguous(), frame.transport
    assert transport is not None
    if not isinstance(transport, HostTransport):
        transport.all_reduce(x)
        return x
    for part in torch.split(x.view(-1), max(1, _AT_ONCE // transport.size)):
        pieces = transport.gather(_bytes(part).numpy(), [part.nbytes] * transport.size)
        terms = (torch.from_numpy(piece).view(x.dtype).float() for piece in pieces)
        part.copy_(sum(terms, torch.zeros(len(part), dtype=torch.float32)))
    return x


@kernel(ops.Receive, lambda op, rows, _, itemsize: rows * op.out.width * itemsize)
def _receive(frame: Frame, op: ops.Receive) -> Tensor:
    return frame.weights.messages.incoming[: len(frame.inputs.tokens)]


@kernel(ops.Send, lambda op, rows, _, itemsize: rows * op.width * itemsize)
def _send(frame: Frame, op: ops.Send) -> Tensor:
    place = frame.weights.messages.outgoing[: len(frame.inputs.tokens)]
    return torch.cat([frame[value] for value in op.values], 1, out=place)[:, :0]


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(-1).view(torch.uint8)


def _compress(x: Tensor) -> Tensor:
    blocks = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % ops.INT8_BLOCK)).reshape(-1, ops.INT8_BLOCK)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    return torch.cat((_bytes(scales), _bytes((blocks / scales).round().to(torch.int8))))


def _expand(piece: Tensor) -> Tensor:
    cut = 4 * (len(piece) // (ops.INT8_BLOCK + 4))
    return piece[cut:].view(torch.int8).view(-1, ops.INT8_BLOCK) * piece[:cut].view(torch.float32)[:, None]
