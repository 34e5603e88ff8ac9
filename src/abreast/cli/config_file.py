"""``--config FILE``: a command's flags in a YAML file, as vLLM reads them. No message quotes a line of the file."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from abreast.cli.dotted_flags import set_key, takes_json
from abreast.cli.metavars import LIST
from abreast.core.errors import ConfigError, did_you_mean
from abreast.core.sizes import MIB, format_size
from abreast.options.command import Parser
from abreast.system.files import decode_user_text, read_user_bytes

_LARGEST = MIB
_MOST_VALUES = 100_000
"""In one setting. YAML's aliases let a few lines stand for any number."""
_TAG = "tag:yaml.org,2002:"
_SWITCH_WORDS = yaml.SafeLoader.bool_values
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")
_PASTED = {
    r"\s*```": "this is a Markdown fence. Delete the line",
    r"[ \w.:-]*[\xa0\u3000]": "it has a no-break or full-width space. Type a plain one",
    r"[ \w.-]*\uff1a": "it has a full-width colon. Type a plain one, and a space",
}
"""What comes with text from a page or an input method, and is hard to see. Each matches from a line's start."""
_CURLY_QUOTES = re.compile("[\u2018\u201c].*[\u2019\u201d]", re.DOTALL)


class Setting(NamedTuple):
    """One call of a flag's action."""

    action: argparse.Action
    flag: str
    value: Any


class _Fault(Exception):
    """With the node that is at fault, and the cause and the fix."""


def read_config_file(parser: Parser, path: Path) -> list[Setting]:
    if len(data := read_user_bytes(path)) > _LARGEST:
        raise ConfigError(f"{path} is over {format_size(_LARGEST)}. Give --config a YAML file of flags")
    text = decode_user_text(data, str(path))
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None or root.tag == _TAG + "null":  # a failed copy must not start a server without its key
            raise ConfigError(f"{path} holds no setting. Fill it, or leave out --config")
        return list(_settings(parser, root))
    except _Fault as fault:
        line, problem = fault.args[0].start_mark.line, fault.args[1]
    except yaml.MarkedYAMLError as error:
        line, problem = _yaml_problem(error)
    except yaml.reader.ReaderError as error:
        line, problem = text.count("\n", 0, error.position), "it holds a control character. Delete that"
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply, or a value in it holds itself. Simplify it") from None
    lines = text.split("\n")
    for number in range(max(0, line - 1), min(line + 1, len(lines))):  # YAML often stumbles only on the next line
        for pattern, cause in _PASTED.items():
            if re.match(pattern, lines[number]):
                line, problem = number, cause
    raise ConfigError(f"{path}, line {line + 1}: {problem}")


def _yaml_problem(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    """The scanner notices an open quote or a missing colon only on a later line. Its context has the right one."""
    is_earlier = isinstance(error, yaml.scanner.ScannerError) and error.context_mark
    mark, problem = error.context_mark if is_earlier else error.problem_mark, str(error.problem)
    if "'\\t'" in problem:
        problem, fix = "it has a tab", "Use spaces"
    elif "another document" in problem:
        problem, fix = "a second document begins", "Delete the ---"
    else:
        problem = re.sub(r"(alias|anchor|handle|character|found) '.*?'", r"\1", problem)
        fix = "Write `key: value`, with quotes around a value that has punctuation"
    return mark.line if mark else 0, f"this is not valid YAML ({problem}). {fix}"


def _settings(parser: Parser, root: yaml.Node) -> Iterator[Setting]:
    if not isinstance(root, yaml.MappingNode):
        raise _Fault(root, "each line must be a flag and its value, with a space after the colon, as in `seed: 1`")
    earlier: dict[str, yaml.Node] = {}
    dotted: dict[argparse.Action, dict[str, Any]] = {}
    for key, node in root.value:
        flag, action, inner = _flag_of(parser, key)
        for name, other in earlier.items():
            shorter, longer = sorted((f"{name}.", ".".join([action.dest, *inner, ""])), key=len)
            if longer.startswith(shorter):
                raise _Fault(key, f"{key.value} is already set on line {other.start_mark.line + 1}. Keep one of them")
        earlier[".".join([action.dest, *inner])] = key
        try:
            if inner:
                set_key(dotted.setdefault(action, {}), inner, _plain(node))
                yield Setting(action, flag, _converted(parser, action, json.dumps(dotted[action])))
            else:
                yield from _calls(parser, action, flag, node)
        except argparse.ArgumentError as error:
            raise _Fault(key, f"{key.value} {error.message}".replace(" invalid ", " has an invalid ", 1)) from None


def _flag_of(parser: Parser, key: yaml.Node) -> tuple[str, argparse.Action, list[str]]:
    """With the keys that follow its dots."""
    if not (isinstance(key.value, str) and re.fullmatch(r"[\w.-]{1,80}", key.value)):
        raise _Fault(key, "this key is not the name of a flag. Write `key: value`, with a plain colon and spaces")
    name, *inner = key.value.lstrip("-").split(".")
    flag = "--" + name.replace("_", "-")
    if flag in ("--config", "--help"):
        raise _Fault(key, f"{name} works only on the command line. Delete the line")
    if not (action := parser.action_of(flag)) or (inner and not takes_json(action)):
        hint = did_you_mean(key.value, (it[2:] for it in parser.offered_flags() if it.startswith("--")))
        raise _Fault(key, f"{key.value!r} is not a flag of `{parser.prog}`.{hint}")
    return flag, action, inner


def _calls(parser: Parser, action: argparse.Action, flag: str, node: yaml.Node) -> Iterator[Setting]:
    if _plain(node) is None and not node.value:  # so that a key that begins with # does not leave a server open
        raise _Fault(node, f"{flag[2:]} has no value. Give one, in quotes if it begins with # or &, or delete the line")
    if node.tag == _TAG + "null":
        return
    may_stand_alone = action.nargs == "?" and action.const is not True  # --hf-token reads true and false itself
    if action.nargs == 0 or (may_stand_alone and node.tag == _TAG + "bool"):
        if (is_on := _SWITCH_WORDS.get(str(node.value).lower())) is None:
            raise _Fault(node, f"{flag[2:]} must be true or false")
        opposite = "--" + flag.removeprefix("--no-") if flag.startswith("--no-") else "--no-" + flag[2:]
        if is_on or opposite in action.option_strings:
            yield Setting(action, flag if is_on else opposite, action.const)
        return
    texts = [_text(item) for item in (node.value if isinstance(node, yaml.SequenceNode) else [node])]
    if isinstance(node, yaml.MappingNode) and not (takes_json(action) or action.metavar == "NAME=PATH"):
        raise _Fault(node, f"{flag[2:]} takes no mapping. Check the indentation, or put its value in quotes")
    if isinstance(action, argparse._AppendAction):
        calls = [[text] for text in texts]
    elif len(texts) < 2 or action.nargs in ("+", "*"):
        calls = [texts] if texts else []
    elif action.metavar == LIST or action.help == argparse.SUPPRESS:
        calls = [[",".join(texts)]]
    else:
        raise _Fault(node, f"{flag[2:]} takes one value, and not a list")
    yield from (Setting(action, flag, _converted(parser, action, *call)) for call in calls)


def _converted(parser: Parser, action: argparse.Action, *texts: str) -> Any:
    values = [parser._get_value(action, text) for text in texts]
    for value in values:
        parser._check_value(action, value)
    return values if action.nargs in ("+", "*") else values[0]


def _text(node: yaml.Node) -> str:
    """A single value is taken as it is written, so that the key 0123 and the revision 1.10 keep their digits."""
    if isinstance(node, yaml.ScalarNode) and node.tag == _TAG + "null":
        raise _Fault(node, "this entry has no value. Give one, in quotes if it begins with # or &")
    return str(node.value) if isinstance(node, yaml.ScalarNode) else json.dumps(_plain(node))


def _plain(root: yaml.Node) -> Any:
    """As JSON would hold it."""
    constructor, allowance = yaml.constructor.SafeConstructor(), iter(range(_MOST_VALUES))

    def plain(node: yaml.Node) -> Any:
        if next(allowance, None) is None:
            raise _Fault(root, f"this setting has over {_MOST_VALUES} values. Shorten it")
        if node.tag.removeprefix(_TAG) not in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp"):
            raise _Fault(node, "YAML reads this value as a tag. Put it in quotes")
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            mapping: dict[str, Any] = {}
            for key, value in node.value:
                if not isinstance(key.value, str):
                    raise _Fault(key, "YAML reads these braces as a mapping. Put the value in quotes")
                if key.value in mapping:
                    raise _Fault(key, f"{key.value!r} is set twice. Keep one of them")
                mapping[key.value] = plain(value)
            return mapping
        assert isinstance(node, yaml.ScalarNode)
        if not node.style and _CURLY_QUOTES.fullmatch(node.value):
            raise _Fault(node, "the value has curly quotes, which would be a part of it. Type straight ones")
        if not node.style and node.value != node.value.strip():
            raise _Fault(node, "the value begins or ends with a no-break or full-width space. Delete that")
        if not node.style and _EXPONENT.fullmatch(node.value):  # PyYAML would take 1e6 for text
            return float(node.value)
        try:
            return node.value if node.tag == _TAG + "timestamp" else constructor.construct_object(node)
        except (ValueError, KeyError):
            raise _Fault(node, "YAML cannot read this value. Put it in quotes") from None

    return plain(root)
