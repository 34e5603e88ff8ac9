"""The language of the elementwise op: a Python expression of named operands, ``+ - * /`` and the functions below.

Each backend compiles the same text against its own versions of the functions.
"""

import ast
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

MOST_OPERANDS = 6
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "silu": lambda x: x * (0.5 + 0.5 * np.tanh(x / 2)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "tanh": np.tanh,
    "exp": np.exp,
    "softplus": lambda x: np.logaddexp(x, 0),
    "minimum": np.minimum,
    "maximum": np.maximum,
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}
"""The definitions. The self-test holds each backend's versions to them."""
_ARITHMETIC = ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.UnaryOp, ast.USub
_SYNTAX = ast.Expression, ast.Call, ast.Name, ast.Load, ast.Constant, *_ARITHMETIC


@functools.cache
def checked(names: tuple[str, ...], expression: str) -> str:
    """The formula as the text of a lambda, without that word: ``gate, up: silu(gate) * up``."""
    known = {*names, *FUNCTIONS}
    for node in ast.walk(ast.parse(expression, mode="eval")):
        if not isinstance(node, _SYNTAX) or (isinstance(node, ast.Name) and node.id not in known):
            raise ValueError(f"The formula {expression!r} holds {ast.unparse(node) or node}, which no backend knows.")
    if len(names) > MOST_OPERANDS:
        raise ValueError(f"The formula {expression!r} has more than {MOST_OPERANDS} operands. Split it.")
    return f"{', '.join(names)}: {expression}"


class _Subtracting(ast.NodeTransformer):
    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return ast.BinOp(ast.Constant(0.0), ast.Sub(), self.visit(node.operand))


def without_negation(expression: str) -> str:
    """With ``0.0 - x`` for each ``-x``, for a backend that has only binary operators."""
    return ast.unparse(_Subtracting().visit(ast.parse(expression.strip(), mode="eval")))


def compiled(formula: str, functions: Mapping[str, Any]) -> Callable[..., Any]:
    """A function of the operands, in their order. Formulas come from model files, never from a checkpoint."""
    function: Callable[..., Any] = eval(f"lambda {formula}", {name: functions[name] for name in FUNCTIONS})
    return function
