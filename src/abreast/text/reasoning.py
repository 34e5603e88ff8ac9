"""Splits a model's reasoning, between <think> and </think>, from its reply."""

OPENER, CLOSER = "<think>", "</think>"


def is_open(prompt: str) -> bool:
    """Some templates write the opener for the model."""
    return prompt.rstrip().endswith(OPENER)


def partial_end(text: str, marker: str) -> int:
    """The index from which the text must be held back, since it may yet become whitespace and then the marker."""
    start = next(
        (i for i in range(max(0, len(text) - len(marker) + 1), len(text)) if marker.startswith(text[i:])), None
    )
    return len(text[:start].rstrip())


class Reasoning:
    """Only a block at the very start counts. The result does not depend on how the text is cut into chunks."""

    def __init__(self, opened: bool) -> None:
        self._opened = opened
        self._state = "start"
        self._held = ""

    def feed(self, chunk: str, last: bool = False) -> tuple[str, str]:
        """The new reasoning, and the new reply. Whitespace around the markers is dropped."""
        text, thought, self._held = self._held + chunk, "", ""
        if self._state == "start":
            if OPENER.startswith(text.lstrip()) and text.lstrip() != OPENER and not last:
                self._held = text
                return "", ""
            if self._opened or text.lstrip().startswith(OPENER):
                self._state, text = "entering", text.lstrip().removeprefix(OPENER)
            else:
                self._state = "replying"
        if self._state == "entering" and (text := text.lstrip()):
            self._state = "thinking"
        if self._state == "thinking":
            thought, closed, text = text.partition(CLOSER)
            if closed:
                self._state, thought = "leaving", thought.rstrip()
            elif not last:
                cut = partial_end(thought, CLOSER)
                thought, self._held = thought[:cut], thought[cut:]
        if self._state == "leaving" and (text := text.lstrip()):
            self._state = "replying"
        return thought, text
