"""Writes a model's text as it comes. At a terminal it stays text: it cannot move the cursor or set the title."""

import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str) -> None:
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)
    sys.stdout.write(text)
    sys.stdout.flush()
