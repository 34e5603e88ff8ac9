"""The turns of a conversation in a dataset, as ShareGPT or OpenAI spells them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

KEYS = ("conversations", "conversation", "messages")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
}


class Turn(NamedTuple):
    role: str | None
    """``system``, ``user`` or ``assistant``. None for any other."""
    text: str


def turns_of(entry: Any) -> list[Turn]:
    """Those that hold text."""
    turns = []
    for message in next((entry[key] for key in KEYS if isinstance(entry, Mapping) and _is_list(entry.get(key))), []):
        if isinstance(message, Mapping):
            text = message.get("value", message.get("content"))
            if _is_list(parts := text or ""):
                text = "\n".join(str(part["text"]) for part in parts if isinstance(part, Mapping) and "text" in part)
            if isinstance(text, str):
                turns.append(Turn(_ROLES.get(str(message.get("from", message.get("role"))).lower()), text))
    return turns


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def exchanges(turns: Sequence[Turn]) -> list[tuple[str, str]]:
    """Each question of the user's that the assistant answers, with that answer."""
    spoken = [turn for turn in turns if turn.role in ("user", "assistant")]
    return [
        (one.text, other.text) for one, other in pairwise(spoken) if (one.role, other.role) == ("user", "assistant")
    ]
