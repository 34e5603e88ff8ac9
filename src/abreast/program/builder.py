"""What a model file writes its program with."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

from abreast.program import formula, ops
from abreast.program.op import Op, Paged, Routing, Value
from abreast.program.ops.lookup import OnDemand
from abreast.program.program import Program
from abreast.program.rope import Rotation
from abreast.weights.view import Weight


class Builder:
    """Each method appends an op and returns its value. A ``name`` is a module's, without ``.weight``."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._ids, self._layers = itertools.count(), itertools.count()

    def new_layer(self) -> int:
        """For a ``Paged`` or a ``Recurrent``."""
        return next(self._layers)

    def append(self, op: Op) -> None:
        """For an op without a result."""
        self._ops.append(op)

    def emit(self, kind: type[Op], width: int, *fields: Any, depth: int = 1, **named: Any) -> Value:
        """Appends an op of any kind. ``fields`` are those after its result."""
        self._ops.append(kind(*(out := Value(next(self._ids), width, depth), *fields), **named))
        return out

    def embed(self, name: str, rows: int, width: int, by: Literal["tokens", "positions", "types"] = "tokens") -> Value:
        return self.emit(ops.Embed, width, Weight.whole(f"{name}.weight", rows, width), by)

    def lookup(self, name: str, rows: int, width: int) -> Value:
        """An embedding whose table is not held. It must come before all other ops."""
        assert not self._ops
        return self.emit(ops.Lookup, width, OnDemand(Weight.whole(f"{name}.weight", rows, width)))

    def columns(self, x: Value, start: int, stop: int) -> Value:
        assert 0 <= start < stop <= x.width
        return self.emit(ops.Columns, stop - start, x, start, depth=x.depth)

    def vector(self, tensor: str, *shape: int) -> Weight:
        """An operand for ``elementwise``, by its tensor's whole name."""
        return Weight.vector(tensor, *shape)

    def elementwise(self, expression: str, **operands: Value | Weight | float) -> Value:
        """For example ``elementwise("cap * tanh(x / cap)", x=logits, cap=30.0)``. One column is broadcast."""
        shapes = {(each.width, each.depth) for each in operands.values() if isinstance(each, Value)}
        width, depth = max(shapes, default=(0, 0))
        shapes |= {(len(each.rows), depth) for each in operands.values() if isinstance(each, Weight)}
        if shapes - {(1, depth)} - {(width, depth)} or not width:
            raise ValueError(f"The values in {expression!r} must have one shape, and not {sorted(shapes)}.")
        text = formula.checked(tuple(operands), expression)
        return self.emit(ops.Elementwise, width, tuple(operands.values()), text, depth=depth)

    def add(self, x: Value, y: Value) -> Value:
        return self.elementwise("x + y", x=x, y=y)

    def scaled(self, x: Value, scale: float) -> Value:
        return x if scale == 1 else self.elementwise("x * scale", x=x, scale=scale)

    def rms_norm(
        self, x: Value, name: str | None, eps: float, width: int | None = None, plus: float = 0.0, shared: bool = True
    ) -> Value:
        """With a ``width``, each head is normed apart, with a gain that is ``shared`` or its own.

        The gain is the stored one ``plus`` a constant. Without a name there is none.
        """
        run = width or x.width
        gain = Weight.whole(f"{name}.weight", run if shared else x.width).added(plus) if name else None
        return self.emit(ops.Norm, x.width, x, gain, None, eps, False, run, depth=x.depth)

    def layer_norm(self, x: Value, name: str, eps: float, width: int | None = None, bias: bool = True) -> Value:
        """With a ``width``, each head is normed apart, and has a row of its own in the gain and the bias."""
        shape = (x.width // width, width) if width else (x.width,)
        gain, offsets = (Weight.vector(f"{name}.{part}", *shape) for part in ("weight", "bias"))
        return self.emit(ops.Norm, x.width, x, gain, offsets if bias else None, eps, True, shape[-1], depth=x.depth)

    def linear(self, x: Value, name: str, width: int, *, bias: bool = False, transposed: bool = False) -> Value:
        return self.linears(x, name, [width], bias=bias, transposed=transposed)[0]

    def linears(
        self, x: Value, name: str, widths: Sequence[int], *, bias: bool, transposed: bool = False, repeats: int = 1
    ) -> list[Value]:
        """Layers that one tensor stores side by side. If they are fused by head, ``widths`` are those of one head."""
        rows = sum(widths) * repeats
        matrix = Weight.whole(f"{name}.weight", *(rows, x.width)[:: -1 if transposed else 1], transposed=transposed)
        parts = zip(matrix.split(widths), Weight.whole(f"{name}.bias", rows).split(widths), strict=True)
        return [self.emit(ops.Linear, len(it.rows), x, it, offsets if bias else None) for it, offsets in parts]

    def rope(self, x: Value, rotation: Rotation, head_dim: int) -> Value:
        assert rotation.width <= head_dim and x.width % head_dim == 0
        assert rotation.width == head_dim or not rotation.ramp  # it scales only the columns that turn
        return self.emit(ops.Rope, x.width, x, rotation, head_dim)

    def attention(
        self, q: Value, k: Value, v: Value, head_dim: int, *, window: int | None = None, **more: Any
    ) -> Value:
        """Stores ``k`` and ``v``, and attends to them. Further keywords are those of ``attend``."""
        assert q.width % k.width == 0
        return self.attend(q, self.store(k, v, head_dim, q.width // k.width, window), **more)

    def store(self, k: Value, v: Value, head_dim: int, group: int, window: int | None = None) -> Paged:
        """In a new layer of the KV cache, each of whose heads ``group`` query heads will read."""
        assert k.width == v.width and k.width % head_dim == 0
        self.append(ops.Store(k, v, cache := Paged(self.new_layer(), k.width // head_dim, head_dim, window), group))
        return cache

    def attend(self, q: Value, cache: Paged, *, scale: float | None = None, **settings: Any) -> Value:
        """Further keywords are those of ``Attend``."""
        group, scale = q.width // (cache.heads * cache.head_dim), cache.head_dim**-0.5 if scale is None else scale
        return self.emit(ops.Attend, q.width, q, cache, group, scale, **settings)

    def route(self, scores: Value, top: int, **settings: Any) -> Routing:
        self._ops.append(ops.Route(routing := Routing(next(self._ids), scores.width, top), scores, **settings))
        return routing

    def dispatch(self, x: Value, routing: Routing) -> Value:
        return self.emit(ops.Dispatch, x.width, x, routing, depth=routing.depth)

    def experts(self, x: Value, routing: Routing, matrices: Sequence[Weight], **settings: Any) -> Value:
        return self.emit(
            ops.Experts, len(matrices[0].rows), x, routing, tuple(matrices), depth=routing.depth, **settings
        )

    def mix(self, x: Value, routing: Routing) -> Value:
        return self.emit(ops.Mix, x.width, x, routing)

    def select(self, x: Value) -> Value:
        """Ends the body and begins the head."""
        return self.emit(ops.Select, x.width, x)

    def program(self, context: int, **settings: Any) -> Program:
        """The last value is the logits."""
        cut = next(index for index, op in enumerate(self._ops) if isinstance(op, ops.Select))
        return Program(tuple(self._ops[:cut]), tuple(self._ops[cut:]), context, **settings)
