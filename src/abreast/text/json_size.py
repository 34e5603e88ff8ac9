"""What a JSON text takes once it is parsed, found without parsing it. That can be a hundred times its length."""

import re

_MARK_BYTES = {b",": 56, b":": 200, b"[": 150, b"{": 600}
"""A value, an entry of a dict, a list, and a dict or a pydantic model: each with the copies that validation makes."""
_STRING_BYTES = 64
_CHUNK = 1 << 16
_FOUR_BYTE_LEADS = [bytes([byte]) for byte in range(0xF0, 0xF5)]
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89abAB]")


def character_bytes(text: bytes) -> int:
    """Python stores every character of a string as wide as its widest."""
    if any(lead in text for lead in _FOUR_BYTE_LEADS) or _ESCAPED_SURROGATE.search(text):
        return 4
    return 1 if text.isascii() and b"\\u" not in text else 2


def structure_bytes(text: bytes) -> int:
    """Of all but the characters of its strings."""
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    size = quotes = 0
    is_utf8 = b"\0" not in text  # in UTF-16, a quote's byte may be half of another character
    for start in range(0, len(text), _CHUNK):
        parts = text[start : start + _CHUNK].split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2] if is_utf8 else parts)
        size += sum(each * outside_strings.count(mark) for mark, each in _MARK_BYTES.items())
        quotes += len(parts) - 1
    return size + quotes // 2 * _STRING_BYTES
