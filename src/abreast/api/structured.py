"""Constrained decoding: the form that a reply must have."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from abreast.core.errors import RequestError, UnknownOptionError
from abreast.options.kinds import SWITCH, TEXT, TEXTS, Kind, check_options, option

MAX_CHARACTERS = 256 << 10
"""In a schema, a regex, a grammar, or all choices together."""
_FORMS = ("json", "regex", "choice", "grammar", "json_object")
_IGNORED_VLLM_FIELDS = ("backend", "disable_fallback", "disable_any_whitespace")
"""There is one backend, and whitespace is fixed unless a pattern is given."""


def _schema(value: Any) -> str:
    """As text, so that a caller's later changes do not reach it."""
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        if isinstance(value, str):
            value = json.loads(value) if len(value) <= MAX_CHARACTERS else {"description": value}
        if not isinstance(value, Mapping | bool):
            raise ValueError
        return json.dumps({} if value is True else value, allow_nan=False)
    except RecursionError:
        raise ValueError from None


_SCHEMA = Kind("a JSON schema: a dict, its text, or a pydantic model", _schema)


@dataclass(init=False)
class StructuredOutputsParams:
    """Give exactly one of the first five."""

    json: Any = option(None, _SCHEMA, "A JSON schema that the reply satisfies.")
    regex: str | None = option(None, TEXT, "A regular expression, in Rust's syntax, that the whole reply matches.")
    choice: list[str] | None = option(None, TEXTS, "The reply is one of these.")
    grammar: str | None = option(None, TEXT, "A grammar in Lark's syntax or in GBNF.")
    json_object: bool | None = option(None, SWITCH, "The reply is any JSON object.")
    whitespace_pattern: str | None = option(None, TEXT, "A regular expression for the whitespace within JSON.")

    def __init__(self, **options: Any) -> None:
        names = [field.name for field in dataclasses.fields(self)]
        for name, value in options.items():
            if name in ("structural_tag", "disable_additional_properties"):
                if value:
                    raise RequestError(f"{name} is not supported. Say it in a grammar, or in the schema itself.")
            elif name not in (*names, *_IGNORED_VLLM_FIELDS):
                raise UnknownOptionError.among(name, names, "a field of structured_outputs")
        vars(self).update({name: options.get(name) for name in names})
        check_options(self, RequestError)
        if len(given := [name for name in _FORMS if getattr(self, name)]) != 1:
            raise RequestError(
                f"structured_outputs takes exactly one of {', '.join(_FORMS)}, not {' and '.join(given) or 'none'}."
            )
        texts = [self.json, self.regex, self.grammar, self.whitespace_pattern, *(self.choice or ())]
        if (size := sum(len(text or "") for text in texts)) > MAX_CHARACTERS:
            raise RequestError(f"The {given[0]} has {size} characters, and the limit is {MAX_CHARACTERS}. Shorten it.")


def _structured(value: Any) -> StructuredOutputsParams:
    fields = vars(value) if isinstance(value, StructuredOutputsParams) else value
    if not isinstance(fields, Mapping):
        raise ValueError
    return StructuredOutputsParams(**fields)


STRUCTURED = Kind("a StructuredOutputsParams, or a dict of its fields", _structured, json.loads)
