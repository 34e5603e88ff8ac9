"""The bytes that each token stands for in the middle of a text. A token may hold part of a character."""

import re
from collections.abc import Mapping
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MOST_KNOWN = 1 << 15
_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
"""Some tokenizers call these special, but without them a reply cannot be read."""


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others, in order, from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(hidden)}


_ALPHABET = _byte_alphabet()


class Pieces:
    def __init__(self, core: Any, added: Mapping[int, Any]) -> None:
        self._core = core
        self._added = {index: token.content for index, token in added.items()}
        self.special = frozenset(index for index, token in added.items() if token.special)
        self.silent = frozenset(index for index in self.special if self._added[index] not in _MARKERS)
        """The special tokens that a reply leaves out."""
        self._byte_level = self._after_a("Ġ") == " "
        self._byte_fallback = self._after_a("<0x41>") == "A"
        self._known: dict[int, bytes] = {}

    def __getitem__(self, token: int) -> bytes:
        if (piece := self._known.get(token)) is None:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            piece = self._known[token] = self._find(token)
        return piece

    def text(self, token: int) -> str:
        return self[token].decode(errors="replace")

    def added_in(self, markup: str) -> dict[str, int]:
        """The added tokens that occur in it."""
        return {text: index for index, text in self._added.items() if text.strip() and text in markup}

    def _find(self, token: int) -> bytes:
        spelling = self._core.id_to_token(token)
        if spelling is None:
            return b""
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        if self._byte_level:
            spelled = token not in self._added and all(character in _ALPHABET for character in spelling)
            return bytes(_ALPHABET[character] for character in spelling) if spelled else str(spelling).encode()
        return self._after_a(spelling).encode()

    def _after_a(self, spelling: str) -> str:
        """Decoders drop the space before a text's first word, so the token is decoded as a second one."""
        decoder = self._core.decoder
        return str(decoder.decode(["a", spelling]))[1:] if decoder else f" {spelling}"
