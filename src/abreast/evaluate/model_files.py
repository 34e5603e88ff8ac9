"""Reads OpenCompass's Python model files as data. Nothing in them is run, and nothing that they name is imported."""

import ast
import copy
import importlib.util
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abreast.core.errors import ConfigError, brief, one_line
from abreast.system.files import read_user_text

_MAX_STEPS = 100_000
_MAX_VALUES = 1_000_000
_MAX_IMPORTS = 8
_METHODS: dict[type, tuple[str, ...]] = {
    list: ("append", "extend", "copy"),
    dict: ("update", "items", "keys", "values", "get", "copy"),
    str: ("split", "replace", "lower", "endswith"),
}
_FUNCTIONS = {
    "dict": dict,
    "list": list,
    "tuple": tuple,
    "sum": sum,
    "zip": lambda *each: list(zip(*each, strict=False)),
}
_NOT_MODELS = {"datasets", "summarizers", "dataset_collections"}


class Symbol(str):
    """An imported name, such as ``opencompass.models.VLLM`` or ``torch.float16``."""


def config_folders(chosen: Path | None) -> list[Path]:
    folders = [*([chosen] if chosen else []), Path("configs")]
    installed = importlib.util.find_spec("opencompass")
    folders += [Path(place) / "configs" for place in (installed and installed.submodule_search_locations) or ()]
    return [folder.absolute() for folder in folders]


def config_files(folder: Path) -> list[Path]:
    """Those under ``models`` come first."""
    return sorted(folder.rglob("*.py"), key=lambda path: ("models" not in path.relative_to(folder).parts, path))


def read_models(path: Path, folders: Sequence[Path]) -> list[dict[str, Any]]:
    models = _Reader(path, folders, _MAX_IMPORTS).read().get("models")
    if not isinstance(models, list | tuple) or not models or not all(isinstance(model, dict) for model in models):
        raise ConfigError(f"{path.absolute()} defines no models. It needs `models = [dict(type=..., path=...)]`.")
    return list(models)


class _Reader:
    def __init__(self, path: Path, folders: Sequence[Path], depth: int) -> None:
        self._path, self._folders, self._depth = path.absolute(), folders, depth
        self._names: dict[str, Any] = {}
        self._steps, self._line = 0, 1

    def read(self) -> dict[str, Any]:
        text = read_user_text(self._path)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(text).body
            self._block(body, False)
        except ConfigError:
            raise
        except SyntaxError as error:
            raise ConfigError(f"{self._path}, line {error.lineno}: {one_line(error.msg)}. Fix it.") from None
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError, MemoryError) as error:
            raise self._fault(f"{type(error).__name__}: {one_line(error)}") from None
        return self._names

    def _fault(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self._path}, line {self._line}: {cause}. A model file is read as data and never run, so write the "
            "values out."
        )

    def _unreadable(self, node: ast.AST) -> ConfigError:
        return self._fault(f"{brief(ast.unparse(node))} cannot be read")

    def _block(self, body: list[ast.stmt], reads_base: bool) -> None:
        for node in body:
            self._line = node.lineno
            match node:
                case ast.ImportFrom() if reads_base and not _NOT_MODELS & set((node.module or "").split(".")):
                    self._import_config(node)
                case ast.Import() | ast.ImportFrom():
                    module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    self._names |= {it.asname or it.name.split(".")[0]: Symbol(module + it.name) for it in node.names}
                case ast.With(items=[ast.withitem(context_expr=ast.Call(func=ast.Name(id="read_base")))]):
                    self._block(node.body, True)
                case ast.Assign():
                    value = self._value(node.value)
                    for target in node.targets:
                        self._assign(target, value)
                case ast.AnnAssign(value=ast.expr() as given):
                    self._assign(node.target, self._value(given))
                case ast.AugAssign():
                    self._assign(node.target, self._value(ast.BinOp(node.target, node.op, node.value)))
                case ast.For(orelse=[]):
                    for each in list(self._value(node.iter)):
                        self._assign(node.target, each)
                        self._block(node.body, False)
                case ast.Expr():
                    self._value(node.value)
                case ast.Delete() if all(isinstance(target, ast.Name) for target in node.targets):
                    pass
                case _:
                    raise self._unreadable(node)

    def _import_config(self, node: ast.ImportFrom) -> None:
        parts = (node.module or "").split(".")
        roots = self._path.parents[node.level - 1 : node.level] if node.level else self._folders
        relative = Path(*(parts[2:] if parts[:2] == ["opencompass", "configs"] else parts)).with_suffix(".py")
        path = next((root / relative for root in roots if (root / relative).is_file()), None)
        if path is None or self._depth == 0:
            raise self._fault(f"{relative} imports itself, or is not under {' or '.join(map(str, roots))}")
        theirs = _Reader(path, self._folders, self._depth - 1).read()
        for alias in node.names:
            self._names |= theirs if alias.name == "*" else {alias.asname or alias.name: theirs[alias.name]}

    def _assign(self, target: ast.expr, value: Any) -> None:
        self._step()
        match target:
            case ast.Name():
                self._names[target.id] = value
            case ast.Tuple() | ast.List():
                for each, part in zip(target.elts, value, strict=True):
                    self._assign(each, part)
            case ast.Subscript():
                self._value(target.value)[self._value(target.slice)] = value
            case _:
                raise self._unreadable(target)

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise self._fault("it takes too many steps")

    def _value(self, node: ast.expr) -> Any:
        self._step()
        value = self._evaluate(node)
        if abs(value) > 2**128 if isinstance(value, int) else hasattr(value, "__len__") and len(value) > _MAX_VALUES:
            raise self._fault("a value is too large")
        return value

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name() if node.id in self._names:
                return self._names[node.id]
            case ast.Name():
                raise self._fault(f"{node.id} is not defined")
            case ast.List() | ast.Tuple():
                parts = [
                    self._value(it.value) if isinstance(it, ast.Starred) else [self._value(it)] for it in node.elts
                ]
                return [each for part in parts for each in part]
            case ast.Dict():
                merged: dict[Any, Any] = {}
                for key, entry in zip(node.keys, node.values, strict=True):
                    merged |= self._value(entry) if key is None else {self._value(key): self._value(entry)}
                return merged
            case ast.Attribute() if isinstance(owner := self._value(node.value), Symbol):
                return Symbol(f"{owner}.{node.attr}")
            case ast.Subscript():
                return self._value(node.value)[self._value(node.slice)]
            case ast.UnaryOp(op=ast.USub()):
                return -self._value(node.operand)
            case ast.BinOp(op=ast.Add()):
                return self._value(node.left) + self._value(node.right)
            case ast.BinOp(op=ast.Mult()):
                factors = self._value(node.left), self._value(node.right)
                if all(isinstance(factor, int | float) for factor in factors):
                    return factors[0] * factors[1]
            case ast.JoinedStr():
                return "".join(str(self._value(part)) for part in node.values)
            case ast.FormattedValue(conversion=-1, format_spec=None):
                return self._value(node.value)
            case ast.ListComp(generators=[loop]):
                made = []
                for each in list(self._value(loop.iter)):
                    self._assign(loop.target, each)
                    if all(map(self._value, loop.ifs)):
                        made.append(self._value(node.elt))
                return made
            case ast.Call():
                return self._call(node)
        raise self._unreadable(node)

    def _call(self, node: ast.Call) -> Any:
        function: Any = None
        match node.func:
            case ast.Name(id=name) if name in _FUNCTIONS:
                function = _FUNCTIONS[name]
            case ast.Name(id="locals"):
                function = self._names.copy
            case ast.Name(id="deepcopy") | ast.Attribute(attr="deepcopy"):
                function = copy.deepcopy
            case ast.Attribute(attr=name) if any(name in names for names in _METHODS.values()):
                owner = self._value(node.func.value)
                function = getattr(owner, name) if name in _METHODS.get(type(owner), ()) else None
        if function is None:
            raise self._unreadable(node)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            keywords |= {keyword.arg: self._value(keyword.value)} if keyword.arg else self._value(keyword.value)
        return function(*map(self._value, node.args), **keywords)
