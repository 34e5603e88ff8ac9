"""Three ways to make one text of questions and answers: plain, by a meta template, and by the chat template."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from abreast.core.errors import ConfigError, brief
from abreast.text.messages import alternating
from abreast.text.tokenizer import Tokenizer

Shots = Sequence[tuple[str, str]]
_TODAY = datetime.datetime(2024, 7, 26)
"""For templates that print the date, so that a score does not depend on the day. It is Llama 3.1's fixed one."""


class Frame(NamedTuple):
    """The text around the last answer."""

    prompt: str
    before: str = ""
    """Between the prompt and an answer that is scored. A reply is asked for without it."""
    after: str = ""


def plain(layout: str, header: str, shots: Shots, question: str) -> Frame:
    """OpenCompass joins turns with a newline. For few-shot losses, it joins the separators as turns too."""
    if layout == "text":
        return Frame(header + "".join(f"{human}{bot}\n\n" for human, bot in shots) + question)
    gap = ["\n"] if layout == "spaced_turns" else []
    pieces = [header, *(piece for shot in shots for piece in (*shot, *gap)), *gap, question]
    return Frame("\n".join(piece for piece in pieces if piece), "\n")


def messages(system: str, layout: str, header: str, shots: Shots, question: str) -> list[dict[str, str]]:
    texts = [*(text for shot in shots for text in shot), question]
    texts = [plain(layout, header, shots, question).prompt] if layout == "text" else [header + texts[0], *texts[1:]]
    return [*([{"role": "system", "content": system}] if system else []), *alternating(texts)]


def render(tokenizer: Tokenizer, options: Mapping[str, Any], conversation: list[dict[str, str]]) -> str:
    variables: dict[str, Any] = {"strftime_now": _TODAY.strftime, **options, "add_generation_prompt": True}
    return tokenizer.templates.render(conversation, **variables)


class Role(NamedTuple):
    name: str
    begin: str
    default: str
    """What it says when the dataset has no turn for it."""
    end: str


@dataclass(frozen=True)
class MetaTemplate:
    """OpenCompass's ``meta_template``."""

    begin: str
    roles: tuple[Role, ...]
    end: str
    eos: tuple[int, ...]

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "MetaTemplate":
        rounds = given.get("round")
        if not isinstance(rounds, list) or not all(isinstance(role, Mapping) for role in rounds):
            raise ConfigError("meta_template needs round=[dict(role='HUMAN', ...), dict(role='BOT', ...)].")
        roles = tuple(Role(*(_text(role, key) for key in ("role", "begin", "prompt", "end"))) for role in rounds)
        if [role.name for role in roles if role.name in ("HUMAN", "BOT")] != ["HUMAN", "BOT"]:
            raise ConfigError("the round of meta_template must have the role HUMAN, and then BOT.")
        eos = given.get("eos_token_id")
        return cls(_text(given, "begin"), roles, _text(given, "end"), (eos,) if isinstance(eos, int) else ())

    def frame(self, layout: str, header: str, shots: Shots, question: str) -> Frame:
        if layout == "text":  # a meta template only wraps turns
            return plain(layout, header, shots, question)
        gap = "\n" if layout == "spaced_turns" else ""
        rounds = "".join(
            f"{opening}{bot}{closing}{gap}" for human, bot in shots for opening, closing in [self._round(human)]
        )
        opening, closing = self._round(question)
        return Frame(self.begin + header + rounds + gap + opening, "", closing + self.end)

    def _round(self, question: str) -> tuple[str, str]:
        """What comes before the answer, and what after it."""
        texts = [role.begin + (question if role.name == "HUMAN" else role.default) + role.end for role in self.roles]
        place, bot = next((index, role) for index, role in enumerate(self.roles) if role.name == "BOT")
        return "".join(texts[:place]) + bot.begin, bot.end + "".join(texts[place + 1 :])


def system_prompt(meta: Any) -> str:
    """A meta template for a chat model gives one as its ``begin``."""
    match meta:
        case {"begin": {"role": "SYSTEM"} as begin}:
            return _text(begin, "prompt")
    return ""


def _text(entry: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := entry.get(key) or "", str):
        raise ConfigError(f"{key} in meta_template must be a string, not {brief(value)}.")
    return value
