"""The registry: for each op, its kernel in plain torch and the memory that it needs. A new op is added here alone."""

from __future__ import annotations

import functools
import importlib
import itertools
import re
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from abreast.core.errors import BackendError
from abreast.core.sizes import round_up
from abreast.core.step import PAGE, Step
from abreast.distributed.transport import HostTransport, Transport
from abreast.program import formula, ops
from abreast.program.op import Op, Paged, Value

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from abreast.backends.torch.weights import Multiply, TorchWeights
    from abreast.program.program import Program
    from abreast.program.rope import Rotation
else:

    class _LazyTorch:
        """Imports torch at its first use, so that a memory plan can read the registry where torch is not installed."""

        def __getattr__(self, name):
            return vars(self).setdefault(name, getattr(importlib.import_module("torch"), name))

    torch = _LazyTorch()

_MOST_SCORES = 1 << 21
"""For one piece of attention, unless a single token's are more."""
_MOST_KEYS = 4096
"""Gathered for one piece, unless a single sequence's are more."""

Scratch = Callable[[Any, int, int, int], int]
"""From the op, its rows, the context and the item size: the bytes it needs beyond four float32 copies of a value."""
REGISTRY: dict[type[Op], tuple[Callable[[Frame, Any], Any], Scratch | None]] = {}
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "sigmoid": lambda x: _tensor(x).sigmoid(),
    "silu": lambda x: torch.nn.functional.silu(_tensor(x)),
    "gelu": lambda x: torch.nn.functional.gelu(_tensor(x)),
    "gelu_tanh": lambda x: torch.nn.functional.gelu(_tensor(x), approximate="tanh"),
    "relu": lambda x: _tensor(x).relu(),
    "tanh": lambda x: _tensor(x).tanh(),
    "minimum": lambda x, y: _tensor(x).minimum(_tensor(y)),
    "maximum": lambda x, y: _tensor(x).maximum(_tensor(y)),
}


@dataclass(frozen=True)
class Inputs:
    """A step, and its arrays on the device."""

    step: Step
    tokens: Tensor
    positions: Tensor
    slots: Sequence[Tensor]
    picked_rows: Tensor


@dataclass
class Frame:
    """All that a kernel reads and writes during one step."""

    program: Program
    weights: TorchWeights
    caches: dict[Paged, Tensor]
    """Each layer's keys and values, by pages, slots, heads and head_dim."""
    transport: Transport | None
    inputs: Inputs
    selected: Tensor | None = None
    values: dict[Value, Any] = field(default_factory=dict)
    memo: dict[Hashable, Any] = field(default_factory=dict)
    """What the first layer works out from the step, for the others to use too."""

    def __getitem__(self, value: Value) -> Tensor:
        tensor: Tensor = self.values[value]
        return tensor

    def ids(self, by: str | None) -> Tensor:
        return self.inputs.positions if by == "positions" else self.inputs.tokens

    def slots(self, cache: Paged) -> Tensor:
        return self.inputs.slots[self.program.group(cache)]

    def cos_sin(self, rotation: Rotation) -> tuple[Tensor, ...]:
        if rotation not in self.memo:
            angles = self.inputs.positions[:, None, None] * self.weights.constant(rotation.frequencies)
            self.memo[rotation] = angles.cos() * rotation.gain, angles.sin() * rotation.gain
        return tuple(self.memo[rotation])


def kernel(kind: type[Op], scratch: Scratch | None = None) -> Callable[[Any], Any]:
    """Registers a function of a frame and an op, which returns the op's result. Inputs may have strided rows."""
    return lambda function: REGISTRY.setdefault(kind, (function, scratch))[0]


def run_plain(frame: Frame, *stage: Op) -> None:
    for op in stage:
        result = REGISTRY[type(op)][0](frame, op)
        if op.output:
            frame.values[op.output] = result


def check_op(op: Op, functions: Container[str] = FUNCTIONS, module: str = __name__) -> bool:
    """Refuses an op that has no kernel, or whose formula calls a function that ``module`` has no version of."""
    if type(op) not in REGISTRY:
        raise BackendError(f"The torch backend has no kernel for {type(op).__name__}. Add one to {module}.")
    for name in re.findall(r"(\w+)\s*\(", op.formula) if isinstance(op, ops.Elementwise) else ():
        if name not in functions:
            raise BackendError(f"The torch backend has no version of the function {name}. Add one to {module}.")
    return True


@kernel(ops.Embed)
def _embed(frame: Frame, op: ops.Embed) -> Tensor:
    ids, own = frame.ids(op.by), op.table.rows
    whole = own == op.table.stored.rows
    return frame.weights.rows(op.table, ids if whole else (ids - own.start).clamp(0, len(own) - 1))


@kernel(ops.Select)
def _select(frame: Frame, op: ops.Select) -> Tensor:
    return frame[op.x][frame.selected]


@kernel(ops.Columns)
def _columns(frame: Frame, op: ops.Columns) -> Tensor:
    return frame[op.x][:, op.start : op.start + op.out.width]


def _tensor(x: Tensor | float) -> Tensor:
    return x if isinstance(x, torch.Tensor) else torch.scalar_tensor(x)


@functools.cache
def _compiled(text: str) -> tuple[Callable[..., Tensor], bool]:
    """The function, and whether it has several steps, each of which would round a 16-bit result."""
    return formula.compiled(text, dict.fromkeys(formula.FUNCTIONS) | FUNCTIONS), len(re.findall(r"[-+*/(]", text)) > 1


@kernel(ops.Elementwise, lambda op, rows, *_: 4 * rows * op.out.width * max(0, len(op.inputs) - 2))
def _elementwise(frame: Frame, op: ops.Elementwise) -> Tensor:
    (function, widen), dtype = _compiled(op.formula), frame.weights.dtype
    operands = (frame[it].to(torch.float32 if widen else dtype) if isinstance(it, Value) else it for it in op.operands)
    return function(*operands).to(dtype)


@kernel(ops.Norm)
def _norm(frame: Frame, op: ops.Norm) -> Tensor:
    runs = frame[op.x].float().view(-1, op.x.width // op.grain, op.grain)
    if op.centred:
        runs = runs - runs.mean(-1, keepdim=True)
    spread = runs.square().mean(-1, keepdim=True)
    # An overflow must come out as NaN, not as a row of zeros that looks like an answer.
    runs = runs * (torch.rsqrt(spread + op.eps) + 0 * spread) * frame.weights.vector(op.gain)
    return torch.flatten(runs + frame.weights.vector(op.bias) if op.bias else runs, 1).to(frame.weights.dtype)


@kernel(ops.Linear)
def linear(frame: Frame, op: ops.Linear, multiply: Multiply | None = None) -> Tensor:
    bias = frame.weights.vector(op.bias) if op.bias else None
    return (multiply or frame.weights.multiply)(frame[op.x], frame.weights[op.weight], bias)


@kernel(ops.Rope)
def _rope(frame: Frame, op: ops.Rope) -> Tensor:
    (cos, sin), half = frame.cos_sin(op.rotation), op.rotation.width // 2
    heads = frame[op.x].view(-1, op.x.width // op.head_dim, op.head_dim)
    real, imaginary, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat((real * cos - imaginary * sin, imaginary * cos + real * sin, rest), -1).flatten(1).to(heads.dtype)


@kernel(ops.Store)
def _store(frame: Frame, op: ops.Store) -> None:
    for part, value in zip(frame.caches[op.cache].flatten(1, 2), (op.keys, op.values), strict=True):
        part[frame.slots(op.cache)] = frame[value].view(-1, *part.shape[1:])


def _attention_scratch(op: ops.Attend, rows: int, context: int, itemsize: int) -> int:
    """Four float32 copies of a piece's keys, values and scores."""
    keys = max(round_up(context, PAGE), _MOST_KEYS)
    return 16 * (2 * keys * op.cache.heads * op.cache.head_dim + max(_MOST_SCORES, op.cache.heads * op.group * keys))


def _pieces(frame: Frame, group: int, heads: int) -> Iterator[tuple[Tensor, ...]]:
    """The rows, positions and page tables of sequences that attend together, with equally many tokens each.

    Decoding sequences of similar length share a piece. A long run of tokens is cut into several.
    """
    step, device = frame.inputs.step, frame.weights.device
    pieces: list[tuple[list[int], list[range], int]] = []
    spans = [range(start, stop) for start, stop in itertools.pairwise(step.starts.tolist())]
    keys = [round_up(int(step.positions[span[-1]]) + 1, PAGE) for span in spans]
    for index in sorted(range(len(spans)), key=lambda index: (len(spans[index]), -keys[index])):
        span = spans[index]
        if len(span) == 1 and pieces and (len(pieces[-1][0]) + 1) * pieces[-1][2] <= _MOST_KEYS:
            pieces[-1][0].append(index)
            pieces[-1][1].append(span)
        else:
            size = max(1, _MOST_SCORES // (heads * keys[index]))
            pieces += [([index], [span[start : start + size]], keys[index]) for start in range(0, len(span), size)]
    tables = torch.tensor(step.tables[group], dtype=torch.long, device=device)
    for sequences, runs, count in pieces:
        rows = torch.tensor([list(run) for run in runs], device=device)
        yield rows, frame.inputs.positions[rows], tables[sequences, : count // PAGE]


@kernel(ops.Attend, _attention_scratch)
def _attend(frame: Frame, op: ops.Attend) -> Tensor:
    x, heads, dim, window = frame[op.x], op.cache.heads, op.cache.head_dim, op.cache.window
    own = slice(op.skip * dim, op.skip * dim + x.shape[1])
    if x.shape[1] < heads * op.group * dim:  # zeros stand for the query heads of other ranks
        x = torch.nn.functional.pad(x, (own.start, heads * op.group * dim - own.stop))
    if (shape := (frame.program.group(op.cache), heads * op.group)) not in frame.memo:
        frame.memo[shape] = list(_pieces(frame, *shape))
    out = x.new_empty(x.shape)
    for rows, positions, tables in frame.memo[shape]:
        keys, values = frame.caches[op.cache][:, tables].flatten(2, 3).float()
        distance = positions[:, :, None] - torch.arange(keys.shape[1], device=x.device)
        hidden = (distance < 0) | (distance >= window) if window else distance < 0
        # Slots before the window or past a sequence's end may hold NaN, which a weight of 0 would not hide.
        values.masked_fill_(hidden.all(1)[..., None, None], 0)
        queries = x[rows].float().view(*rows.shape, heads, op.group, dim) * op.scale
        scores = torch.einsum("sqhgd,skhd->shgqk", queries, keys)
        if op.cap:
            scores.div_(op.cap).tanh_().mul_(op.cap)
        scores.masked_fill_(hidden[:, None, None], -torch.inf)
        out[rows] = torch.einsum("shgqk,skhd->sqhgd", scores.softmax(-1), values).flatten(2).to(x.dtype)
    return out[:, own]


class Routes(NamedTuple):
    """A ``Routing`` on the device. The dispatched rows are sorted by expert."""

    owners: Tensor
    """The token of each dispatched row."""
    places: Tensor
    """For each token, the rows of its experts, in the order of their ids."""
    shares: Tensor
    starts: Tensor
    """The first row of each expert, and the end of the last."""


@kernel(ops.Route)
def _route(frame: Frame, op: ops.Route) -> Routes:
    def best_first(merits: Tensor) -> Tensor:
        return merits.sort(dim=-1, descending=True, stable=True).indices

    scores, top = frame[op.scores].float(), op.out.depth
    shares = {"softmax": torch.softmax, "sigmoid": lambda x, _: x.sigmoid()}[op.scoring](scores, -1)
    merits = shares + frame.weights.vector(op.bias) if op.bias else scores
    if op.kept_groups < op.groups:
        grouped = merits.view(len(scores), op.groups, -1)
        best = grouped.topk(min(2 if op.bias else 1, grouped.shape[2])).values.sum(-1)
        closed = best_first(best)[:, op.kept_groups :, None].expand(-1, -1, grouped.shape[2])
        merits = grouped.scatter(1, closed, -torch.inf).flatten(1)
    chosen = best_first(merits)[:, :top].sort(-1).values
    shares = shares.gather(1, chosen)
    if op.normalise:
        shares = shares / shares.sum(-1, keepdim=True)
    ids, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(op.out.width + 1, device=ids.device), out_int32=True)
    return Routes(order // top, order.argsort().view(-1, top).int(), shares, starts)


@kernel(ops.Dispatch)
def _dispatch(frame: Frame, op: ops.Dispatch) -> Tensor:
    return frame[op.x].index_select(0, frame.values[op.routing].owners)


@kernel(ops.Experts)
def experts(frame: Frame, op: ops.Experts, multiply: Multiply | None = None) -> Tensor:
    """It waits for the device, to learn which experts have rows."""
    parts = zip(torch.split(frame[op.x], frame.values[op.routing].starts.diff().tolist()), op.experts, strict=True)
    multiply = multiply or frame.weights.multiply
    return torch.cat([multiply(rows, frame.weights[matrix], None) for rows, matrix in parts if len(rows)])


@kernel(ops.Mix)
def _mix(frame: Frame, op: ops.Mix) -> Tensor:
    routes: Routes = frame.values[op.routing]
    return (frame[op.x][routes.places].float() * routes.shares[..., None]).sum(1).to(frame.weights.dtype)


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


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(-1).view(torch.uint8)


def _compress(x: Tensor) -> Tensor:
    blocks = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % ops.INT8_BLOCK)).reshape(-1, ops.INT8_BLOCK)
    scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30)
    return torch.cat((_bytes(scales), _bytes((blocks / scales).round().to(torch.int8))))


def _expand(piece: Tensor) -> Tensor:
    cut = 4 * (len(piece) // (ops.INT8_BLOCK + 4))
    return piece[cut:].view(torch.int8).view(-1, ops.INT8_BLOCK) * piece[:cut].view(torch.float32)[:, None]
