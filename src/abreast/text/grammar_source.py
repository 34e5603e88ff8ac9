"""From a schema, regex, choice or grammar to what llguidance compiles."""

import json
import re
from collections.abc import Mapping
from typing import Any

from abreast.text.schemas import simplified

FIXED_SPACES = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Given the freedom, a small model writes whitespace until its tokens run out."""
MAX_STATES = 250_000
"""Of the lexer. Once it is full, the grammar is compiled again, and its guides read their replies again."""


def source_of(wanted: Mapping[str, Any]) -> str:
    """Takes the fields of a StructuredOutputsParams. A ``frame`` is a grammar in which that one is ``@reply``."""
    source = _own_source(wanted)
    if not wanted.get("frame"):
        return source
    inner = json.loads(source)["grammars"][0] if source.startswith('{"grammars"') else {"lark_grammar": source}
    return json.dumps({"grammars": [{"lark_grammar": wanted["frame"]}, inner | {"name": "reply"}]})


def _own_source(wanted: Mapping[str, Any]) -> str:
    from llguidance import LLMatcher, gbnf_to_lark

    if wanted["regex"]:
        return str(LLMatcher.grammar_from_regex(wanted["regex"]))
    if wanted["choice"]:
        options = " | ".join(json.dumps(each, ensure_ascii=False) for each in wanted["choice"])
        return str(LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}"))
    if grammar := wanted["grammar"]:
        is_gbnf = re.search(r"^\s*[\w-]+\s*::=", grammar, re.MULTILINE)
        return str(LLMatcher.grammar_from_lark(gbnf_to_lark.gbnf_to_lark(grammar) if is_gbnf else grammar))
    schema = json.loads(wanted["json"]) if wanted["json"] else {"type": "object"}
    spaces = {"whitespace_pattern": wanted["whitespace_pattern"]} if wanted["whitespace_pattern"] else FIXED_SPACES
    return json.dumps({"grammars": [{"json_schema": strict(simplified(schema), spaces)}]})


def strict(schema: Any, spaces: Any = None) -> Any:
    """With our own settings for llguidance, in place of any in the schema, which could make it lenient."""
    return {**schema, "x-guidance": spaces or FIXED_SPACES} if isinstance(schema, dict) else schema


def matcher_of(source: str, vocabulary: Any, fuel: int = 1) -> Any:
    """llguidance's own limits on a token's work would end a reply half-way: 500 optional properties are too many.

    Only the lexer's work stays near its default, of which ``fuel`` is a multiple, since it takes memory.
    """
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        max_items_in_row=1 << 20, step_max_items=1 << 24, step_lexer_fuel=fuel * 200_000, max_lexer_states=MAX_STATES
    )
    return LLMatcher(vocabulary, source, log_level=0, limits=limits)
