"""Tracks what a line of a model file may have changed, where that line could not be read."""

import ast
from collections.abc import Iterator
from typing import Any, NoReturn

from abreast.core.errors import ConfigError

_CHANGING = ("append", "extend", "insert", "pop", "update", "setdefault", "remove", "clear", "sort", "reverse")


class Unknown:
    """Stands for what an unreadable line made. It is also put into any list or dict that the line may have changed."""

    def __init__(self, fault: ConfigError) -> None:
        self.fault = fault

    def __deepcopy__(self, _: Any) -> "Unknown":
        return self

    def _fail(self, *_: Any) -> NoReturn:
        raise self.fault

    __bool__ = __iter__ = __len__ = __getitem__ = __setitem__ = __contains__ = __repr__ = __add__ = __radd__ = _fail
    __eq__ = _fail
    __hash__ = object.__hash__


def unknowns(value: Any) -> Iterator[Unknown]:
    waiting, seen = [value], set[int]()
    while waiting:
        if isinstance(each := waiting.pop(), Unknown):
            yield each
        elif isinstance(each, list | tuple | dict) and id(each) not in seen:
            seen.add(id(each))
            waiting += each.values() if isinstance(each, dict) else each


def _root(node: ast.AST) -> Iterator[str]:
    """The names whose contents an expression may be."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return (each.id for each in ast.walk(node) if isinstance(each, ast.Name))


def touched(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The names that a statement may bind, and those whose contents it may change."""
    bound, changed = set[str](), set[str]()
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}, changed
    for node in ast.walk(statement):
        match node:
            case ast.alias():
                bound.add(node.asname or node.name)
            case ast.Name(ctx=ast.Store()):
                bound.add(node.id)
            case ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                changed.update(_root(node))
            case ast.For(iter=target) | ast.AugAssign(target=target):
                changed.update(_root(target))
            case ast.Call(func=ast.Attribute(attr=name, value=owner)) if name in _CHANGING:
                changed.update(_root(owner))
            case ast.Expr(value=ast.Call(func=ast.Name(id=name)) as call) if name != "print":
                changed.update(_root(call))
    return bound, changed
