"""The language of the elementwise op: a Python expression of named operands, ``+ - * /`` and the functions below.

Each backend compiles the same text against its own versions of the functions.
"""

import ast
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

MOST_OPERANDS = 4
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "silu": lambda x: x * (0.5 + 0.5 * np.tanh(x / 2)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "minimum": np.minimum,
    "maximum": np.maximum,
}
"""The definitions. The self-test holds each backend's versions to them."""
_SYNTAX = ast.Expression, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Call, ast.Name, ast.Load, ast.Constant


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


def compiled(formula: str, functions: Mapping[str, Any]) -> Callable[..., Any]:
    """A function of the operands, in their order. Formulas come from model files, never from a checkpoint."""
    function: Callable[..., Any] = eval(f"lambda {formula}", {name: functions[name] for name in FUNCTIONS})
    return function
