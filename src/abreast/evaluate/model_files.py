"""Reads OpenCompass's Python model files as data. Nothing in them is run, and nothing that they name is imported."""

import ast
import copy
import importlib.util
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from abreast.core.errors import ConfigError, brief, one_line
from abreast.evaluate.unread_lines import Unknown, touched, unknowns
from abreast.system.files import read_user_text

_MAX_STEPS = 100_000
_MAX_VALUES = 1_000_000
_MAX_IMPORTS = 8
_METHODS: dict[type, tuple[str, ...]] = {
    list: ("append", "extend", "insert", "pop", "copy"),
    dict: ("update", "items", "keys", "values", "get", "pop", "setdefault", "copy"),
    str: ("split", "replace", "lower", "upper", "strip", "lstrip", "rstrip", "startswith", "endswith", "join"),
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.In: lambda part, whole: part in whole, ast.NotIn: lambda part, whole: part not in whole},
}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Mult: operator.mul, ast.Sub: operator.sub, ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv},
}
_IMPORTED: dict[str, Any] = {
    "os.getenv": os.environ.get,
    "os.environ.get": os.environ.get,
    "os.path.join": os.path.join,
}
_FUNCTIONS: dict[str, Any] = {
    **{function.__name__: function for function in (len, int, float, str, min, max, range, sorted, enumerate)},
    **{function.__name__: function for function in (dict, list, tuple, sum, any, all)},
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
    """A line that cannot be read matters only if the models depend on it."""
    reader = _Reader(path, folders, _MAX_IMPORTS)
    models = reader.read().get("models")
    if (unknown := next(unknowns(models), None)) is not None:
        raise unknown.fault
    if not isinstance(models, list | tuple) or not models or not all(isinstance(model, dict) for model in models):
        if reader.faults:
            raise reader.faults[0]
        raise ConfigError(f"{path.absolute()} defines no models. It needs `models = [dict(type=..., path=...)]`.")
    return list(models)


class _Reader:
    def __init__(self, path: Path, folders: Sequence[Path], depth: int) -> None:
        self._path, self._folders, self._depth = path.absolute(), folders, depth
        self._names: dict[str, Any] = {}
        self._steps, self._line = 0, 1
        self.faults: list[ConfigError] = []

    def read(self) -> dict[str, Any]:
        text = read_user_text(self._path)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                body = ast.parse(text).body
        except SyntaxError as error:
            raise ConfigError(f"{self._path}, line {error.lineno}: {one_line(error.msg)}. Fix it.") from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise self._fault(f"{type(error).__name__}: {one_line(error)}") from None
        self._each_alone(body, False)
        return self._names

    def _each_alone(self, body: list[ast.stmt], reads_base: bool) -> None:
        """Goes on past a statement that cannot be read."""
        for statement in body:
            try:
                self._block([statement], reads_base)
            except ConfigError as error:
                self._spoil(statement, error)
            except (
                TypeError,
                ValueError,
                LookupError,
                AttributeError,
                ArithmeticError,
                RecursionError,
                MemoryError,
            ) as error:
                self._spoil(statement, self._fault(f"{type(error).__name__}: {one_line(error)}"))

    def _spoil(self, statement: ast.stmt, fault: ConfigError) -> None:
        self.faults.append(fault)
        unknown, (bound, changed) = Unknown(fault), touched(statement)
        for value in (self._names.get(name) for name in changed):
            if isinstance(value, list):
                value.append(unknown)
            elif isinstance(value, dict):
                value[unknown] = unknown
        # `import *` may have brought any of the names that are later summed into the models.
        self._names |= dict.fromkeys(("models", "_model") if "*" in bound else bound, unknown)

    def _fault(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{self._path}, line {self._line}: {cause}. A model file is read as data and never run, so write the "
            "values out."
        )

    def _unreadable(self, node: ast.AST) -> ConfigError:
        """Without the text of its strings, one of which may be a key."""
        shown = copy.deepcopy(node)
        for each in ast.walk(shown):
            if isinstance(each, ast.Constant) and isinstance(each.value, str):
                each.value = "..."
        return self._fault(f"{brief(ast.unparse(shown))} cannot be read")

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
                    self._each_alone(node.body, True)
                case ast.Assign():
                    value = self._value(node.value)
                    for target in node.targets:
                        self._assign(target, value)
                case ast.AnnAssign(value=ast.expr() as given):
                    self._assign(node.target, self._value(given))
                case ast.AugAssign():
                    self._assign(node.target, self._value(ast.BinOp(node.target, node.op, node.value)))
                case ast.For(orelse=[]):
                    for each in self._each(node.iter):
                        self._assign(node.target, each)
                        self._block(node.body, False)
                case ast.If():
                    self._block(node.body if self._value(node.test) else node.orelse, reads_base)
                case ast.Expr(value=ast.Call(func=ast.Name(id="print"))) | ast.Pass():
                    pass
                case ast.Expr():
                    self._value(node.value)
                case ast.Delete() if all(isinstance(target, ast.Name) for target in node.targets):
                    pass
                case _:
                    raise self._unreadable(node)

    def _import_config(self, node: ast.ImportFrom) -> None:
        parts = (node.module or "").split(".")
        roots = self._path.parents[node.level - 1 : node.level] if node.level else [*self._folders, Path.cwd()]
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
        if (
            abs(value) > 2**128
            if isinstance(value, int)
            else isinstance(value, str | list | dict | range) and len(value) > _MAX_VALUES
        ):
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
                owner, key = self._value(node.value), self._value(node.slice)
                if not isinstance(owner, Symbol):
                    return owner[key]
                if owner == "os.environ":
                    return os.environ[key]
            case ast.Slice():
                return slice(*(part and self._value(part) for part in (node.lower, node.upper, node.step)))
            case ast.IfExp():
                return self._value(node.body if self._value(node.test) else node.orelse)
            case ast.Compare(ops=[how], comparators=[other]):
                return _COMPARISONS[type(how)](self._value(node.left), self._value(other))
            case ast.BoolOp():
                for part in node.values:
                    if bool(value := self._value(part)) == isinstance(node.op, ast.Or):
                        break
                return value
            case ast.UnaryOp(op=ast.Not()):
                return not self._value(node.operand)
            case ast.UnaryOp(op=ast.USub()):
                return -self._value(node.operand)
            case ast.BinOp(op=ast.Add()):
                left, right = self._value(node.left), self._value(node.right)
                if not isinstance(left, Symbol) and not isinstance(right, Symbol):
                    return left + right
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                factors = self._value(node.left), self._value(node.right)
                if all(isinstance(factor, int | float) for factor in factors):
                    return _ARITHMETIC[type(node.op)](*factors)
            case ast.JoinedStr():
                return "".join(str(self._value(part)) for part in node.values)
            case ast.FormattedValue(conversion=-1, format_spec=None):
                return self._value(node.value)
            case ast.ListComp() | ast.GeneratorExp():
                return self._loops(node.generators, lambda: self._value(node.elt))
            case ast.DictComp():
                return dict(self._loops(node.generators, lambda: (self._value(node.key), self._value(node.value))))
            case ast.Call():
                return self._call(node)
        raise self._unreadable(node)

    def _loops(self, loops: list[ast.comprehension], make: Callable[[], Any]) -> list[Any]:
        if not loops:
            return [make()]
        made = []
        for each in self._each(loops[0].iter):
            self._assign(loops[0].target, each)
            if all(map(self._value, loops[0].ifs)):
                made += self._loops(loops[1:], make)
        return made

    def _each(self, node: ast.expr) -> list[Any]:
        if isinstance(values := self._value(node), Symbol):  # such as a list of datasets, whose file is not read
            raise self._unreadable(node)
        return list(values)

    def _imported(self, node: ast.expr) -> Any:
        first, dot, rest = ast.unparse(node).partition(".")
        return _IMPORTED.get(f"{module}{dot}{rest}") if isinstance(module := self._names.get(first), Symbol) else None

    def _call(self, node: ast.Call) -> Any:
        function: Any = None
        match node.func:
            case ast.Name(id=name) if name in _FUNCTIONS:
                function = _FUNCTIONS[name]
            case ast.Name(id="locals"):
                function = self._names.copy
            case ast.Name(id="deepcopy") | ast.Attribute(attr="deepcopy"):
                function = copy.deepcopy
            case ast.Attribute() | ast.Name() if (imported := self._imported(node.func)) is not None:
                function = imported
            case ast.Attribute(attr=name) if any(name in names for names in _METHODS.values()):
                owner = self._value(node.func.value)
                if isinstance(owner, Unknown):
                    raise owner.fault
                function = getattr(owner, name) if name in _METHODS.get(type(owner), ()) else None
        if function is None:
            raise self._unreadable(node)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            keywords |= {keyword.arg: self._value(keyword.value)} if keyword.arg else self._value(keyword.value)
        return function(*map(self._value, node.args), **keywords)
