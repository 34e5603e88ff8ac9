"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from abreast.text.chat.patterns import ID, INDEX, atoms

ANY_TEXT = "/(?s:.*)/"
_SLOTS = {ID: "/[A-Za-z0-9]{9}/", INDEX: "/[0-9]{1,4}/"}
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*"|[,:] ?|[{}\[\]])')


def escaped(text: str) -> str:
    """For a regex between slashes."""
    return "".join(it if it.isalnum() else f"\\x{{{ord(it):x}}}" for it in text)


def either(alternatives: list[str]) -> str:
    return alternatives[0] if len(alternatives) == 1 else f"({' | '.join(alternatives)})"


class Rules:
    def __init__(self, special: Mapping[str, int]) -> None:
        """``special`` has the tokens of the markup that no text in a grammar can stand for."""
        self._special, self._lines, self._known = special, list[str](), dict[tuple[str, str], str]()
        longest_first = sorted(special, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._known:
            name = self._known[body, options] = self.new_name()
            self.define(name + options, body)
        return self._known[body, options]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._known:
            self._known[body, "terminal"] = self.define(self.new_name().upper(), body)
        return self._known[body, "terminal"]

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def text(self, text: str, as_json: bool = False) -> str:
        """The lexer never backs up, so text that a JSON value could also begin with is cut where JSON would cut it."""
        parts = self._splitter.split(text)
        if as_json:
            parts = [token for part in parts for token in _JSON_TOKEN.split(part)]
        written = (f"<[{self._special[it]}]>" if it in self._special else _string(it) for it in parts if it)
        return " ".join(written) or '""'

    def pattern(self, pattern: str, as_json: bool = False, **slots: str) -> str:
        parts, text = list[str](), ""
        for atom in atoms(pattern):
            if atom in _SLOTS:
                parts, text = [*parts, self.text(text, as_json), _SLOTS[atom]], ""
            else:
                text += slots.get(atom[1:], atom) if atom[0] == "$" else atom
        return " ".join([*parts, self.text(text, as_json)])

    def until(self, regex: str, closer: str) -> str:
        """Text that matches the regex, and ends at the first closer."""
        lead, *rest = self._splitter.split(closer, maxsplit=1)
        body = self.terminal(f"{regex} {_string(lead)}" if lead else regex)
        return f"{body} {self.text(''.join(rest))}" if rest else self.rule(body, "[lazy]")


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
