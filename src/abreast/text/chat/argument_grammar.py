"""A tool's schema as grammar rules, in the notation in which the model writes arguments.

llguidance knows only JSON, so it is left the values that are the same in both.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from abreast.text.chat.formats import JSON, PYTHON, Literals, Tags
from abreast.text.chat.patterns import KEY
from abreast.text.chat.rules import ANY_TEXT, Rules, either, escaped
from abreast.text.grammar import Unenforceable
from abreast.text.grammar_source import strict
from abreast.text.schemas import KEYWORDS, constraints, declared_kinds, kind_of, mapped, resolve, simplified

Schema = dict[str, Any]
_DATE = r"[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|[12][0-9]))"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE, _HOST = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])", r"[a-z0-9]+([.-][a-z0-9]+)*"
_HEX = "[0-9a-f]{1,4}"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+[YMWD]|T[0-9]+[HMS]|([0-9]+D)?T[0-9]+H[0-9]+M([0-9]+S)?|[0-9]+DT[0-9]+H)",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": rf"{_HEX}(:{_HEX}){{7}}|({_HEX}(:{_HEX}){{0,3}})?::({_HEX}(:{_HEX}){{0,2}})?",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[a-z][a-z0-9+.-]*:([A-Za-z0-9._~!$&'()*+,;=:@\x2f?-]|%[0-9A-Fa-f]{2})*(#[A-Za-z0-9._~\x2f-]*)?",
}
_FOR_RUST = {r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]", "/": r"\x2f", r"\/": r"\x2f", "\n": r"\n", "$|^": "|"}
"""A schema's pattern is JavaScript's, whose classes are ASCII."""
_FREE_KEY = r"[\w$@.-]{1,64}"
_IN_SINGLE_QUOTES = r"/([^'\\\n]|\\['\\nt])*/"
_WRITTEN = {
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
"""The keywords that rules of our own can keep."""
_MOST_STEPS = 64
_CONSTANTS = {"boolean": (True, False), "null": (None,)}


def _refusal(reason: str) -> Unenforceable:
    return Unenforceable("The schema", reason)


def arguments_rule(rules: Rules, syntax: Literals | Tags, parameters: Any) -> str:
    schema = simplified({"type": "object", **(parameters or {"additionalProperties": False})})
    if syntax == JSON:
        return rules.rule(f"%json {json.dumps(strict(schema))}")
    try:
        return _Writer(rules, syntax, schema).arguments()
    except Unenforceable:
        raise
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        raise _refusal("it is no valid JSON schema") from None


class _Writer:
    def __init__(self, rules: Rules, syntax: Literals | Tags, root: Schema) -> None:
        self._rules, self._syntax, self._root = rules, syntax, root
        self._values: dict[str, str] = {}

    def arguments(self) -> str:
        objects = [it for it in self._alternatives(self._root) if "object" in self._kinds(it)]
        return self._one_of([self._object(it, outermost=True) for it in objects])

    def _one_of(self, alternatives: list[str]) -> str:
        if not alternatives:
            raise _refusal("no text satisfies it")
        return self._rules.rule(either(alternatives))

    def _alternatives(self, schema: Any, steps: int = 0) -> list[Schema]:
        """Schemas with no reference or combination at their top, of which a value must satisfy one."""
        if steps > _MOST_STEPS:
            raise _refusal("its references go in a circle")
        if isinstance(schema, bool):
            return [{}] if schema else []
        for key in ("$ref", "allOf", "anyOf", "oneOf"):
            if key not in schema:
                continue
            parts = [resolve(self._root, schema[key])] if key == "$ref" else schema[key]
            if None in parts:
                raise _refusal(f"the reference {schema[key]} leads nowhere")
            found = [{name: value for name, value in schema.items() if name != key}]
            for group in [[part] for part in parts] if key == "allOf" else [parts]:
                own = [it for part in group for it in self._alternatives(part, steps + 1)]
                found = [merged for one in found for other in own for merged in _merged(one, other)]
                if len(found) > _MOST_STEPS**2:
                    raise _refusal("it is too complex")
            return [it for each in found for it in self._alternatives(each, steps + 1)]
        for key in sorted(constraints(schema) - {"type", "enum", "const"} - set().union(*KEYWORDS.values())):
            raise _refusal(f"it has the keyword {key}")
        return [schema]

    def _kinds(self, schema: Schema) -> list[str]:
        return declared_kinds(schema) or list(KEYWORDS)

    def _listed(self, schema: Schema) -> list[Any] | None:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        return values and [it for it in values if kind_of(it) in self._kinds(schema)]

    def _json(self, schema: Schema, kind: str) -> str:
        """One type of it, left to llguidance. Its references still lead into the whole schema."""
        is_whole = kind == "number" and "type" in schema and "number" not in _type_names(schema)
        own = {key: value for key, value in schema.items() if key in KEYWORDS[kind]}
        own["type"] = "integer" if is_whole else kind
        if '"$ref"' in json.dumps(own):
            own = mapped(own | {"$defs": {"root": self._root}}, _into_root)
        return self._rules.rule(f"%json {json.dumps(strict(own))}")

    def _object(self, schema: Schema, outermost: bool = False) -> str:
        syntax, rules = self._syntax, self._rules
        if self._listed(schema) is not None:
            return self._one_of([rules.text(syntax.write(it)) for it in self._listed(schema) or ()])
        _check_keywords(schema, "object")
        if isinstance(syntax, Tags):
            return self._members(schema, lambda key, value: self._tagged(syntax, key, value), "")
        opening, colon, comma, closing = syntax.punctuation(outermost)

        def member(key: str | None, value: Any) -> str:
            before, _, after = syntax.key("KEY", outermost).partition("KEY")
            if key is None:
                return f"/{escaped(before)}{_FREE_KEY}{escaped(after + colon)}/ {self._value(syntax, value)}"
            return f"{rules.text(syntax.key(key, outermost) + colon)} {self._value(syntax, value)}"

        return f"{rules.text(opening)} {self._members(schema, member, rules.text(comma))} {rules.text(closing)}"

    def _members(self, schema: Schema, member: Callable[[str | None, Any], str], comma: str) -> str:
        """In the schema's order. Other keys are written only if it lists none."""
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        properties = schema.get("properties", {})
        properties = properties | {it: others for it in required if it not in properties}
        if not properties:
            free = member(None, others) if others is not False else None
            return f"({free} ({comma} {free})*)?" if free else '""'
        first = rest = '""'
        for key in reversed(sorted(properties) if self._syntax.sorts_keys else properties):
            value = properties[key]
            if value is False and key not in required:
                continue
            own, is_optional = self._rules.rule(member(key, value)), key not in required
            first = self._rules.rule(f"{own} {rest} | {first}" if is_optional else f"{own} {rest}")
            rest = self._rules.rule(f"({comma} {own}){'?' if is_optional else ''} {rest}")
        return first

    def _tagged(self, syntax: Tags, key: str | None, schema: Any) -> str:
        rules, found = self._rules, []

        def opener(kind: str) -> str:
            before, _, after = syntax.opener_of(KEY, kind).partition(KEY)
            if key is None:
                return f"{rules.text(before)} /{_FREE_KEY}/ {rules.text(after)}"
            return rules.text(before + key + after)

        for each in self._alternatives(schema):
            if (listed := self._listed(each)) is not None:
                texts = [(kind_of(it), text) for it in listed for text in _raw_spellings(it)]
                found += [f"{opener(kind)} {rules.text(text + syntax.closer)}" for kind, text in texts]
                continue
            for kind in self._kinds(each):
                if kind == "string":
                    found.append(f"{opener(kind)} {rules.until(_string_regex(each), syntax.closer)}")
                elif kind in _CONSTANTS:
                    spelled = (text for it in _CONSTANTS[kind] for text in _raw_spellings(it))
                    found += [f"{opener(kind)} {rules.text(text + syntax.closer)}" for text in spelled]
                else:
                    found.append(f"{opener(kind)} {self._json(each, kind)} {rules.text(syntax.closer)}")
        return self._one_of(found)

    def _value(self, syntax: Literals, schema: Any) -> str:
        """Each distinct schema has one rule, which lets one refer to itself."""
        key = json.dumps(schema)
        if key not in self._values:
            name = self._values[key] = self._rules.new_name()
            found = []
            for each in self._alternatives(schema):
                if (listed := self._listed(each)) is not None:
                    found += [self._rules.text(text) for it in listed for text in _spellings(syntax, it)]
                else:
                    found += [self._of_kind(syntax, each, kind) for kind in self._kinds(each)]
            self._rules.define(name, self._one_of(found))
        return self._values[key]

    def _of_kind(self, syntax: Literals, schema: Schema, kind: str) -> str:
        rules = self._rules
        match kind:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(syntax, schema)
            case "boolean" | "null":
                return either([rules.text(text) for it in _CONSTANTS[kind] for text in _spellings(syntax, it)])
            case "string" if syntax.keywords:
                regex, quote = _string_regex(schema), rules.text("'")
                inner = _IN_SINGLE_QUOTES if regex == ANY_TEXT else rf"(/[^'\\\n]*/ & {regex})"
                return either([self._json(schema, kind), rules.terminal(f"{quote} {inner} {quote}")])
            case "string" if syntax.quote:
                return f"{rules.text(syntax.quote)} {rules.until(_string_regex(schema), syntax.quote)}"
        return self._json(schema, kind)

    def _array(self, syntax: Literals, schema: Schema) -> str:
        _check_keywords(schema, "array")
        comma, items = self._rules.text(syntax.punctuation(False)[2]), schema.get("items", True)
        fixed, items = (items, False) if isinstance(items, list) else (schema.get("prefixItems", []), items)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if fixed or items is False:
            if least > len(fixed):
                raise _refusal("it has a minItems beyond its prefixItems")
            values = [self._value(syntax, it) for it in fixed[:most]]
            return f'"[" {f" {comma} ".join(values)} "]"'
        item, more = self._value(syntax, items), f"{{{max(0, least - 1)},{'' if most is None else int(most) - 1}}}"
        some = "" if most == 0 else item if most == 1 else f"{item} ({comma} {item}){more}"
        return f'"[" {f"({some})?" if some and not least else some} "]"'


def _spellings(syntax: Literals, value: Any) -> list[str]:
    """Templates for Python's notation write some values as JSON, and others as Python does."""
    others = (json.dumps(value, ensure_ascii=False), repr(value)) if syntax.keywords else ()
    return list(dict.fromkeys((syntax.write(value, False), *others)))


def _raw_spellings(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else _spellings(PYTHON, value)


def _check_keywords(schema: Schema, kind: str) -> None:
    for key in sorted(schema.keys() & KEYWORDS[kind] - _WRITTEN[kind]):
        raise _refusal(f"it has the keyword {key}")


def _type_names(schema: Schema) -> set[str]:
    names = {schema["type"]} if isinstance(schema["type"], str) else set(schema["type"])
    return names | {"integer"} if "number" in names else names


def _merged(one: Schema, other: Schema) -> list[Schema]:
    """What satisfies both, if anything does."""
    result = one | other
    for key in constraints(one) & constraints(other):
        if key == "properties":
            both = one[key].keys() & other[key].keys()
            result[key] = one[key] | other[key] | {it: {"allOf": [one[key][it], other[key][it]]} for it in both}
        elif key == "required":
            result[key] = [*one[key], *other[key]]
        elif key == "type":
            result[key] = sorted(_type_names(one) & _type_names(other))
            if not result[key]:
                return []
        elif one[key] != other[key]:
            raise _refusal(f"it combines two schemas that both have {key}")
    return [result]


def _into_root(schema: Mapping[str, Any]) -> Schema:
    reference = schema.get("$ref")
    is_local = isinstance(reference, str) and reference.startswith("#")
    return {**schema, "$ref": f"#/$defs/root{str(reference)[1:]}"} if is_local else dict(schema)


def _string_regex(schema: Schema) -> str:
    parts = []
    if "minLength" in schema or "maxLength" in schema:
        parts.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/")
    if "format" in schema:
        parts.append(f"/{_FORMATS[schema['format']]}/")
    if pattern := schema.get("pattern"):
        inner = pattern.removeprefix("^")
        inner = inner.removesuffix("$") if not inner.endswith("\\$") else inner
        before, after = ("" if it else "(?s:.*)" for it in (pattern.startswith("^"), pattern.endswith(inner + "$")))
        inner = re.sub(r"\\.|[/\n]|\$\|\^", lambda found: _FOR_RUST.get(found[0], found[0]), inner)
        parts.append(f"/{before}(?:{inner}){after}/")
    return f"({' & '.join(parts)})" if parts else ANY_TEXT
