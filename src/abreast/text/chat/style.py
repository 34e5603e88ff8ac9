"""All that follows from a model's chat template and tokenizer, worked out once."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from abreast.text.chat import known
from abreast.text.chat.formats import ReplyFormat
from abreast.text.chat.probe import Findings, Traits, probe, with_spellings
from abreast.text.tokenizer import Tokenizer

_MOST_KEPT = 8


@dataclass(frozen=True)
class Style:
    source: str
    traits: Traits
    form: ReplyFormat
    reasons: bool
    """The template or the vocabulary has the markers of reasoning."""
    tokens: Mapping[str, int]
    """The added tokens in the markup."""
    silent: frozenset[int]
    """The special tokens that a reply's text leaves out."""
    silent_with_tools: frozenset[int]


class Styles:
    def __init__(self, tokenizer: Tokenizer, eos: Collection[int]) -> None:
        self._tokenizer, self._ends = tokenizer, {tokenizer.pieces.text(token) for token in eos} - {""}
        self._made: dict[tuple[str, str, str], Style] = {}

    def get(self, source: str, tool_parser: str, reasoning_parser: str) -> Style:
        """The parsers are names from ``known.py``. The template's own format stands unless they name another."""
        key = source, tool_parser, reasoning_parser
        if (style := self._made.get(key)) is None:
            render = functools.partial(self._tokenizer.templates.render_source, source)
            style = self._style(source, probe(render, source, self._ends), tool_parser, reasoning_parser)
            self._made = dict([*self._made.items()][-_MOST_KEPT:]) | {key: style}
        return style

    def _style(self, source: str, found: Findings, tool_parser: str, reasoning_parser: str) -> Style:
        form, pieces = found.form, self._tokenizer.pieces
        if reasoning_parser == "none":
            form = replace(form, reasoning=None)
        elif reasoning_parser != "think" and known.REASONING[reasoning_parser].reasoning != form.reasoning:
            form = replace(known.REASONING[reasoning_parser], calls=form.calls)
        if named := known.CALLS.get(tool_parser):
            spellings = with_spellings(form.calls[0], named) if found.traits.shows_calls and form.calls else ()
            form = replace(form, calls=spellings if named[0] in spellings else named)
        tokens, without_calls = (pieces.added_in("\0".join(it.markup())) for it in (form, replace(form, calls=())))
        is_named = reasoning_parser != "think"
        reasons = form.reasoning is not None and (found.reasons or is_named or form.reasoning.closer in tokens)
        silent = (pieces.silent - set(it.values()) for it in (without_calls, tokens))
        return Style(source, found.traits, form, reasons, tokens, *silent)
