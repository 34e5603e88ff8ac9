"""What a model file writes its program with."""

import itertools
from typing import Literal

from abreast.program.ops import (
    Activation,
    Add,
    Attend,
    CacheShape,
    Embed,
    Experts,
    Function,
    Linear,
    Mix,
    Norm,
    Op,
    Program,
    Rope,
    Route,
    Select,
    Store,
    Value,
)
from abreast.program.rope import Rotation
from abreast.weights.source import Weight


class Builder:
    """Each method appends an op and returns its value. A ``name`` is a module's, without ``.weight``."""

    def __init__(self) -> None:
        self._ops: list[Op] = []
        self._ids = itertools.count()
        self._cache = CacheShape(0, 0, 0)
        self._ties: list[tuple[str, str]] = []

    def _value(self, width: int, depth: int = 1) -> Value:
        return Value(next(self._ids), width, depth)

    def _emit(self, op: Op) -> Value:
        self._ops.append(op)
        assert op.output is not None
        return op.output

    def embed(self, name: str, rows: int, width: int, by: Literal["tokens", "positions"] = "tokens") -> Value:
        return self._emit(Embed(self._value(width), Weight.whole(f"{name}.weight", rows, width), by))

    def rms_norm(self, x: Value, name: str, eps: float, width: int | None = None) -> Value:
        """With a ``width``, each head is normed apart."""
        gain = Weight.whole(f"{name}.weight", width or x.width)
        return self._emit(Norm(self._value(x.width), x, gain, None, eps, centred=False))

    def layer_norm(self, x: Value, name: str, eps: float) -> Value:
        gain, bias = (Weight.whole(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        return self._emit(Norm(self._value(x.width), x, gain, bias, eps, centred=True))

    def add(self, x: Value, y: Value) -> Value:
        return self._emit(Add(self._value(x.width), x, y))

    def linear(self, x: Value, name: str, width: int, *, bias: bool = False, transposed: bool = False) -> Value:
        return self.linears(x, name, [width], bias=bias, transposed=transposed)[0]

    def linears(self, x: Value, name: str, widths: list[int], *, bias: bool, transposed: bool) -> list[Value]:
        """Several layers that the checkpoint stores side by side in one tensor."""
        shape = (x.width, sum(widths)) if transposed else (sum(widths), x.width)
        weight = Weight.whole(f"{name}.weight", *shape, transposed=transposed)
        offsets = Weight.whole(f"{name}.bias", sum(widths))
        return [
            self._emit(Linear(self._value(b - a), x, weight.part(a, b), offsets.part(a, b) if bias else None))
            for a, b in itertools.pairwise(itertools.accumulate(widths, initial=0))
        ]

    def activation(self, function: Function, x: Value, times: Value | None = None) -> Value:
        return self._emit(Activation(self._value(x.width, x.depth), x, times, function))

    def rope(self, x: Value, rotation: Rotation) -> Value:
        return self._emit(Rope(self._value(x.width), x, rotation))

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        head_dim: int,
        *,
        scale: float | None = None,
        window: int | None = None,
        cap: float | None = None,
    ) -> Value:
        """Stores ``k`` and ``v`` in a new layer of the cache, and attends to it."""
        layer = self._cache.layers
        self._cache = CacheShape(layer + 1, k.width // head_dim, head_dim)
        self._ops.append(Store(k, v, layer))
        scale = head_dim**-0.5 if scale is None else scale
        return self._emit(Attend(self._value(q.width), q, layer, q.width // k.width, scale, window, cap=cap))

    def experts(
        self,
        x: Value,
        name: str,
        parts: tuple[str, str, str],
        count: int,
        top: int,
        width: int,
        function: Function,
        normalise: bool,
    ) -> Value:
        """A mixture of gated MLPs. ``parts`` names an expert's gate, up and down layers."""

        def layer(rows: Value, part: str, outputs: int) -> Value:
            names = (f"{name}.experts.{index}.{part}.weight" for index in range(count))
            matrices = tuple(Weight.whole(each, outputs, rows.width) for each in names)
            return self._emit(Experts(self._value(outputs, top), rows, matrices))

        scores = self.linear(x, f"{name}.gate", count)
        routed = self._emit(Route(self._value(x.width, top), x, scores, normalise))
        inner = self.activation(function, layer(routed, parts[0], width), layer(routed, parts[1], width))
        results = layer(inner, parts[2], x.width)
        return self._emit(Mix(self._value(x.width), results))

    def select(self, x: Value) -> Value:
        """Ends the body and begins the head."""
        return self._emit(Select(self._value(x.width), x))

    def tie(self, name: str, other: str) -> None:
        self._ties.append((f"{name}.weight", f"{other}.weight"))

    def program(self, context: int) -> Program:
        """The last value is the logits."""
        cut = next(index for index, op in enumerate(self._ops) if isinstance(op, Select))
        return Program(tuple(self._ops[:cut]), tuple(self._ops[cut:]), self._cache, context, tuple(self._ties))
