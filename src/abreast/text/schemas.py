"""What a JSON schema says: the types that it allows, and which of its keywords constrain anything."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

_ONE = (
    *("items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems", "unevaluatedItems"),
        *("contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames", "minProperties"),
        *("maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    },
    "boolean": set(),
    "null": set(),
}
"""For each type, those that apply to it alone."""
_GENERAL = {"type", "enum", "const", "anyOf", "oneOf", "allOf", "not", "if", "then", "else", "$ref", "$dynamicRef"}
_CONSTRAINING = _GENERAL.union(*KEYWORDS.values(), {"$recursiveRef"})
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
"""Those that llguidance enforces. The standard makes any other an annotation."""
_NEUTRAL = {"minProperties": 0, "minItems": 0, "minLength": 0, "not": False, "patternProperties": {}, "allOf": []}
_MAX_DEPTH = 16


def kind_of(value: Any) -> str:
    """An integer is a number."""
    kinds = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def declared_kinds(schema: Mapping[str, Any]) -> list[str]:
    given = schema.get("type")
    names = [it for it in (given if isinstance(given, list) else [given]) if isinstance(it, str)]
    return list(dict.fromkeys("number" if name == "integer" else name for name in names))


def resolve(root: Any, reference: Any) -> Any:
    """None if it leads nowhere."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for part in reference.split("/")[1:]:
        key = unquote(part).replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        root = root.get(key) if isinstance(root, Mapping) else None
    return root


def _alternatives(root: Any, schema: Any, seen: set[int], depth: int = 0) -> list[Mapping[str, Any]]:
    """The schema, and all that it refers to or is made of."""
    if not isinstance(schema, Mapping) or id(schema) in seen or depth > _MAX_DEPTH:
        return []
    seen.add(id(schema))
    lists = [schema[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)]
    parts = [resolve(root, schema.get("$ref")), *(part for parts in lists for part in parts)]
    return [schema, *(it for part in parts for it in _alternatives(root, part, seen, depth + 1))]


def property_names(root: Any) -> set[str]:
    listed = (it.get("properties") for it in _alternatives(root, root, set()))
    return {name for properties in listed if isinstance(properties, Mapping) for name in properties}


def kinds_of_property(root: Any, key: str) -> set[str]:
    """Empty if the schema does not say. It may be malformed, since only a grammar needs it to be right."""
    kinds = set()
    for outer in _alternatives(root, root, set()):
        properties = outer.get("properties")
        listed = properties.get(key) if isinstance(properties, Mapping) else None
        for schema in _alternatives(root, outer.get("additionalProperties") if listed is None else listed, set()):
            values = [schema["const"]] if "const" in schema else schema.get("enum")
            kinds |= {*map(kind_of, values)} if isinstance(values, list) else {*declared_kinds(schema)}
            kinds |= {"null"} if schema.get("nullable") is True else set()
    return kinds & KEYWORDS.keys()


def mapped(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """With ``change`` applied to it and to each schema in it, innermost first."""
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _LISTS and isinstance(value, list):
            result[key] = [mapped(it, change) for it in value]
        elif key in _MAPS and isinstance(value, Mapping):
            result[key] = {name: mapped(it, change) for name, it in value.items()}
        elif key in _ONE:
            result[key] = mapped(value, change)
    return change(result)


def constraints(schema: Any) -> set[str]:
    return schema.keys() & _CONSTRAINING if isinstance(schema, dict) else set()


def simplified(schema: Any) -> Any:
    """Without the keywords that rule out no value, some of which llguidance would refuse."""
    return mapped(schema, _simplified)


def _simplified(schema: dict[str, Any]) -> dict[str, Any]:
    """zod writes a value that may be missing as ``{"not": {}}`` or that value."""
    for key in ("anyOf", "oneOf"):
        if isinstance(schema.get(key), list):
            schema[key] = [it for it in schema[key] if not (isinstance(it, dict) and _allows_all(it.get("not")))]
    return {key: value for key, value in schema.items() if not _is_idle(schema, key, value)}


def _allows_all(schema: Any, of_kind: str | None = None) -> bool:
    if not isinstance(schema, dict):
        return schema is True
    return not constraints(schema) - ({"type"} if of_kind in declared_kinds(schema) else set())


def _is_idle(schema: dict[str, Any], key: str, value: Any) -> bool:
    kinds = declared_kinds(schema)
    if kinds and any(key in keywords and kind not in kinds for kind, keywords in KEYWORDS.items()):
        return True
    match key:
        case "propertyNames":
            return _allows_all(value, "string")
        case "unevaluatedItems" | "unevaluatedProperties" | "additionalItems":
            return _allows_all(value) or (key == "additionalItems" and not isinstance(schema.get("items"), list))
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(it == [] or _allows_all(it) for it in value.values())
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_all(schema.get(it, True)) for it in ("then", "else"))
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "$dynamicAnchor" | "$recursiveAnchor":
            return True
        case "pattern":
            return value in ("", ".*", "^.*", r"[\s\S]*", r"^[\s\S]*$")
        case "format":
            return value not in _FORMATS
    return key in _NEUTRAL and type(value) is type(_NEUTRAL[key]) and value == _NEUTRAL[key]
