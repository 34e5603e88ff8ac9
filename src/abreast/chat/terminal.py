"""Reads the user's lines from a terminal or a pipe, and writes the model's text. Bad bytes never end the chat."""

import io
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from abreast.core.notices import notice
from abreast.system.files import unicode_encoding

_SURROGATES = re.compile("[\ud800-\udfff]+")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(text: str, stream: TextIO | None = None) -> None:
    """At a terminal, control characters are escaped, so that a model cannot move the cursor or set the title."""
    stream = stream or sys.stdout
    if stream.isatty():
        text = _CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)
    stream.write(text)
    stream.flush()


def status(text: str) -> None:
    show(f"{text}\n", sys.stderr)


def interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def lines() -> Iterator[str]:
    for line in _typed() if interactive() else _piped():
        whole = _SURROGATES.sub("", line)
        if whole != line:
            notice("some bytes of that line are not UTF-8, and were left out. Send the text as UTF-8.")
        yield whole.strip()


def _piped() -> Iterator[str]:
    if sys.stdin is None:
        return
    source: Any = sys.stdin.buffer
    encoding = unicode_encoding(source.peek(4))
    text = io.TextIOWrapper(source, encoding, "surrogateescape" if encoding == "utf-8-sig" else "replace")
    try:
        yield from iter(text.readline, "")
    finally:
        text.detach()  # or stdin would close with it


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    # Only menus need the cursor position, and asking for it hangs on a terminal that does not answer.
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
    session: PromptSession[str] = PromptSession(key_bindings=_bindings(), output=create_output(always_prefer_tty=True))
    while True:
        try:
            yield session.prompt(">>> ", prompt_continuation="... ")
        except KeyboardInterrupt:
            status("Type /exit or press Ctrl-D to leave.")
        except EOFError:
            return


def _bindings() -> Any:
    """Moves and deletes by graphemes, the characters that a reader sees. An emoji may be several code points."""
    from prompt_toolkit.key_binding import KeyBindings
    from wcwidth import iter_graphemes

    def before(buffer: Any) -> int:
        return len([*iter_graphemes(buffer.document.text_before_cursor[-256:])][-1]) if buffer.cursor_position else 0

    def after(buffer: Any) -> int:
        return len(next(iter_graphemes(buffer.document.text_after_cursor[:256]), ""))

    def move(buffer: Any, distance: int) -> None:
        buffer.cursor_position += distance

    keys = KeyBindings()
    keys.add("backspace")(lambda event: event.current_buffer.delete_before_cursor(before(event.current_buffer)))
    keys.add("delete")(lambda event: event.current_buffer.delete(after(event.current_buffer)))
    keys.add("left")(lambda event: move(event.current_buffer, -before(event.current_buffer)))
    keys.add("right")(lambda event: move(event.current_buffer, after(event.current_buffer)))
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return keys
