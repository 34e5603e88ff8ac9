"""What was released keeps working: exported names and their parameters, options, commands, flags and routes.

fixtures/surface.json describes the last release. Additions pass. At a release, and only then, renew it with
``python tests/test_surface.py > tests/fixtures/surface.json``.
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import re
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

import abreast
from abreast.options.config import EngineConfig
from abreast.options.foreign import ENGINE_OPTIONS, SAMPLING_OPTIONS
from abreast.server.routes import build_app
from abreast.server.settings import ServerConfig

RELEASED = Path(__file__).parent / "fixtures" / "surface.json"
PROTOCOLS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe_function(function):
    """A parameter is its name, its kind, and the repr of its default or None."""
    parameters = [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]
    return {"parameters": parameters, "async": inspect.iscoroutinefunction(function)}


def describe_fields(name, owner):
    for field in dataclasses.fields(owner):
        entry = {"required": True} if field.default is dataclasses.MISSING else {"default": repr(field.default)}
        choices = field.metadata["kind"].choices if "kind" in field.metadata else ()
        yield f"{name}.{field.name}", entry | ({"choices": list(choices)} if choices else {})


def describe_class(name, owner):
    yield name, {"bases": [base.__name__ for base in owner.__mro__ if base.__module__ == "builtins"]}
    for base in reversed(owner.__mro__):
        if not base.__module__.startswith("abreast"):
            continue
        assigned = re.findall(r"self\.(\w+)(?=(?:, self\.\w+)*(?::[^=\n]+)? = )", inspect.getsource(base))
        for member in (*assigned, *inspect.get_annotations(base), *vars(base)):
            if not member.startswith("_") or member in PROTOCOLS:
                value = getattr(owner, member, None)
                # Users get a Group from init(), so its constructor is not public.
                if (owner.__name__, member) != ("Group", "__init__"):
                    yield f"{name}.{member}", describe_function(value) if inspect.isroutine(value) else {}
    if dataclasses.is_dataclass(owner):
        yield from describe_fields(name, owner)


def describe_exports(module):
    for export in module.__all__:
        name, value = f"{module.__name__}.{export}", getattr(module, export)
        yield from describe_class(name, value) if inspect.isclass(value) else [(name, describe_function(value))]


def parser_of(module):
    """The parser that ``python -m module`` uses."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        mock.patch.object(sys, "stdout", None),  # or the command would change the encoding of the real one
        warnings.catch_warnings(),
        contextlib.suppress(SystemExit),
    ):
        warnings.simplefilter("ignore")  # runpy warns of a module that is already imported
        runpy.run_module(module, run_name="__main__")
    return parse.call_args.args[0]


def describe_command(name, parser):
    yield name, {"needs": [it.option_strings[0] for it in parser._actions if it.required and it.option_strings]}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for command, subparser in action.choices.items():
                yield from describe_command(f"{name} {command}", subparser)
            continue
        entry = {"nargs": action.nargs, "required": action.required}
        entry |= {} if action.default == argparse.SUPPRESS else {"default": str(action.default)}
        entry |= {"choices": list(action.choices)} if action.choices else {}
        for spelling in action.option_strings or [f"<argument {positionals.index(action) + 1}>"]:
            yield f"{name} {spelling}", entry


def surface():
    entries = [*describe_exports(abreast), *describe_exports(abreast.distributed)]
    entries += [*describe_fields("engine option", EngineConfig), *describe_fields("server option", ServerConfig)]
    entries += [(f"engine option.{name}", {}) for name in ENGINE_OPTIONS]
    entries += [(f"sampling option.{name}", {}) for name in SAMPLING_OPTIONS]
    for module in ("abreast", "abreast.distributed.launch"):
        entries += describe_command(f"python -m {module}", parser_of(module))
    routes = build_app(mock.MagicMock(**{"first.budget.capacity": 0})).routes
    return dict(entries) | {f"route {method} {route.path}": {} for route in routes for method in route.methods}


def parameter_changes(old, new):
    """Why a call that worked with the old parameters could fail, or mean something else, with the new."""
    positions, by_name = [name for name, kind, _ in new if kind in POSITIONAL], {each[0]: each for each in new}
    for position, (name, kind, default) in enumerate(old):
        if kind in VARIADIC:
            if kind not in [each[1] for each in new]:
                yield f"the variadic parameter {name} is gone"
        elif name not in by_name:
            yield f"the parameter {name} is gone"
        elif kind in POSITIONAL and positions[position : position + 1] != [name]:
            yield f"the parameter {name} is no longer at position {position}"
        elif by_name[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"the parameter {name} can no longer be given by name"
        elif default is not None and by_name[name][2] != default:
            yield f"the default of {name} was {default}, and is {by_name[name][2] or 'gone'}"
    for name, kind, default in new:
        if default is None and kind not in VARIADIC and name not in [each[0] for each in old]:
            yield f"the new parameter {name} has no default"


def entry_changes(old, new):
    for key, was in old.items():
        now = new.get(key)
        if key == "parameters":
            yield from ["it is no longer a function"] if now is None else parameter_changes(was, now)
        elif key in ("choices", "bases"):
            yield from (f"{each} is no longer among its {key}" for each in was if now and each not in now)
        elif key == "needs":
            yield from (f"it now requires {flag}" for flag in now if flag not in was)
        elif (key, was) == ("nargs", None) and now in ("+", "?"):  # the flag still takes one value
            continue
        elif now != was and not (key == "required" and was):
            yield f"{key} was {was}, and is {now}"


def breaking_changes(released, current):
    return [
        f"{name}: {change}"
        for name, old in released.items()
        for change in (entry_changes(old, current[name]) if name in current else ["it is gone"])
    ]


def test_all_that_was_released_is_still_there():
    changes = breaking_changes(json.loads(RELEASED.read_text()), surface())
    assert not changes, "These changes would break users of the last release:\n" + "\n".join(changes)


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0, **more: None, None),
        (lambda a=0, b=1, c=2, **others: None, None),
        (lambda a, *, c=2, **more: None, "b is gone"),
        (lambda a, d=0, b=1, *, c=2, **more: None, "b is no longer at position 1"),
        (lambda a, *, b=1, c=2, **more: None, "b is no longer at position 1"),
        (lambda a, /, b=1, *, c=2, **more: None, "a can no longer be given by name"),
        (lambda a, b=1, *, c=3, **more: None, "the default of c was 2, and is 3"),
        (lambda a, b=1, *, c=2, d, **more: None, "d has no default"),
        (lambda a, b=1, *, c=2: None, "more is gone"),
    ],
)
def test_only_an_incompatible_signature_is_reported(changed, said):
    released = {"f": describe_function(lambda a, b=1, *, c=2, **more: None)}
    changes = breaking_changes(released, {"f": describe_function(changed), "added": {}})
    assert [said in change for change in changes] == ([True] if said else [])


def test_a_removed_name_choice_or_default_is_reported():
    released = {"a": {}, "b": {"choices": ["x", "y"], "default": "x"}, "c": {"needs": []}}
    assert breaking_changes(released, {"b": {"choices": ["y", "z"], "default": "y"}, "c": {"needs": ["--n"]}}) == [
        "a: it is gone",
        "b: x is no longer among its choices",
        "b: default was x, and is y",
        "c: it now requires --n",
    ]


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(surface().items())]
    print("{\n" + ",\n".join(lines) + "\n}")
