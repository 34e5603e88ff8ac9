"""The elementwise op. Each formula becomes a kernel of its own, which computes in float32."""

import functools
import linecache
from typing import Any

import triton
import triton.language as tl

from abreast.backends.torch.ops import Frame, check_op
from abreast.backends.torch.table import kernel
from abreast.program.op import Value
from abreast.program.ops import Elementwise
from abreast.weights.view import Weight

_COLUMNS = 1024
_SOURCE = """@jit
def _formula(out_, {parameters}, WIDTH_: tl.constexpr, COLUMNS_: tl.constexpr):
    row_, j_ = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS_ + tl.arange(0, COLUMNS_)
    {loads}
    tl.store(out_ + row_ * WIDTH_ + j_, ({expression}).to(out_.dtype.element_ty), j_ < WIDTH_)
"""
_LOADS = {
    "columns": "{0} = tl.load({0}_at + row_ * {0}_row + j_, j_ < WIDTH_, other=1.0).to(tl.float32)",
    "broadcast": "{0} = tl.zeros([COLUMNS_], tl.float32) + tl.load({0}_at + row_ * {0}_row).to(tl.float32)",
    "number": "{0} = tl.zeros([COLUMNS_], tl.float32) + {0}_number",
}
"""By the kind of operand. A weight is read like a value whose rows are 0 apart."""
FUNCTIONS = {
    "sigmoid": "tl.sigmoid(x)",
    "silu": "x * tl.sigmoid(x)",
    "gelu": "x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))",
    "gelu_tanh": "x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))",
    "relu": "tl.where(x < 0, 0.0, x)",
    "relu2": "tl.where(x < 0, 0.0, x * x)",
    "exp": "tl.exp(x)",
    # Far below 0, adding 1 would lose the digits of exp x, which is then the result.
    "softplus": "tl.where(x < -9, tl.exp(x), tl.where(x < 0, 0.0, x) + tl.log(1 + tl.exp(-tl.abs(x))))",
    # By its series near 0, where the difference would lose its digits.
    "tanh": "tl.where(x * x < 0.01, x - x * x * x * (1 / 3 - x * x * (2 / 15)), 2 * tl.sigmoid(2 * x) - 1)",
    "minimum": "tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)",
    "maximum": "tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)",
    "clamp": "minimum(maximum(x, y), z)",
}


@functools.cache
def _generated(formula: str, kinds: tuple[str, ...]) -> Any:
    """Numbers are arguments of the launch, so layers that differ only in those share one kernel."""
    names, _, expression = formula.partition(": ")
    operands = list(zip(names.split(", "), kinds, strict=True))
    source = "".join(f"@jit\ndef {name}(x, y=0, z=0):\n    return {body}\n" for name, body in FUNCTIONS.items())
    source += _SOURCE.format(
        parameters=", ".join(f"{it}_number" if kind == "number" else f"{it}_at, {it}_row" for it, kind in operands),
        loads="\n    ".join(_LOADS[kind].format(name) for name, kind in operands),
        expression=expression,
    )
    path, scope = f"<formula {formula} {kinds}>", {"__name__": __name__, "tl": tl, "jit": triton.jit}
    linecache.cache[path] = len(source), None, source.splitlines(True), path  # Triton reads a kernel's source
    exec(compile(source, path, "exec"), scope)
    return scope["_formula"]


@kernel("elementwise", Elementwise, when=lambda table, op: check_op(op, FUNCTIONS, __name__))
def elementwise(frame: Frame, op: Elementwise) -> None:
    x, arguments, kinds = frame[op.inputs[0]], list[Any](), list[str]()
    vector = frame.weights.vector
    for each in op.operands:
        if isinstance(each, Value | Weight):
            kinds.append("broadcast" if op.is_broadcast(each) else "columns")
            arguments += (frame[each], frame[each].stride(0)) if isinstance(each, Value) else (vector(each), 0)
        else:
            kinds.append("number")
            arguments.append(float(each))
    out = frame.values[op.out] = x.new_empty(len(x), op.out.width)
    _formula = _generated(op.formula, tuple(kinds))
    _formula[len(x), triton.cdiv(op.out.width, _COLUMNS)](out, *arguments, WIDTH_=op.out.width, COLUMNS_=_COLUMNS)
