"""The grammar of a whole reply: its calls in the model's own syntax, and the text that it may write instead."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from abreast.text.chat.argument_grammar import arguments_rule
from abreast.text.chat.formats import CallFormat, ReplyFormat
from abreast.text.chat.patterns import NAME, SLOTS, atoms, first_atom
from abreast.text.chat.rules import ANY_TEXT, Rules, either, escaped

Text = Literal["none", "free", "constrained"]
"""Constrained text is the grammar ``@reply``."""


def reply_grammar(
    form: ReplyFormat, special: Mapping[str, int], tools: Sequence[tuple[str, Any]], text: Text, several: bool
) -> str:
    """``tools`` are names with the schemas of their arguments."""
    rules, alternatives = Rules(special), []
    opener, closer = (rules.text(it) for it in form.text)
    if text == "constrained":
        alternatives.append(f"{opener} @reply")
    if not tools:
        return rules.grammar(either(alternatives))
    calls = form.calls[0]
    marker = "" if calls.is_bare else first_atom(calls.first)
    lead = calls.first[: calls.first.index(marker) + len(marker)]
    as_json = calls.is_bare and text == "constrained"
    after_lead = _calls(rules, calls, tools, several, len(lead), as_json)
    alternatives.append(f"{rules.text(lead)} {after_lead}")
    if text == "free" and form.text.opener:
        then_calls = f"({rules.text(form.resume)} {alternatives[-1]})?"
        alternatives.append(f"{opener} {ANY_TEXT}" + (f" ({closer} {then_calls})?" if form.text.closer else ""))
    elif text == "free" and calls.is_bare:
        alternatives.append(rules.terminal(f"{ANY_TEXT} & ~/{_start_of_call(calls, tools)}(?s:.*)/"))
    elif text == "free":
        alternatives = [rules.terminal(ANY_TEXT), f"{rules.until(ANY_TEXT, marker)} {after_lead}"]
    return rules.grammar(either(alternatives))


def _calls(
    rules: Rules, form: CallFormat, tools: Sequence[tuple[str, Any]], several: bool, written: int, as_json: bool
) -> str:
    """Without the first ``written`` characters."""
    arguments = {name: arguments_rule(rules, form.arguments, schema) for name, schema in tools}

    def call(head: str) -> str:
        quoted = form.envelope is not None
        names = {name: name.replace("\\", "\\\\").replace('"', '\\"') if quoted else name for name in arguments}
        return rules.rule(either([f"{rules.pattern(head, as_json, name=names[it])} {arguments[it]}" for it in names]))

    further = f"{call(form.head(False))}*" if several and form.next is not None else ""
    return rules.rule(f"{call(form.head(True)[written:])} {further} {rules.pattern(form.tail)}")


def _start_of_call(form: CallFormat, tools: Sequence[tuple[str, Any]]) -> str:
    """A regex for what the parser would take as one, up to the end of the tool's name."""
    parts = []
    for atom in atoms(form.head(True)):
        if atom == NAME:
            break
        parts += [] if atom.isspace() else [r"\w+" if atom in SLOTS else escaped(atom)]
    return r"\s*".join(["", *parts, f"({'|'.join(escaped(name) for name, _ in tools)})"])
