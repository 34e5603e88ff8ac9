"""One entry in a table of other tools' options, and the short ways to write many."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from abreast.core.errors import AbreastError, brief
from abreast.core.notices import notice

_notice_once = functools.cache(notice)


@dataclass(frozen=True)
class Foreign:
    why: str
    """Why it has no effect, or why it is refused and what to do."""
    neutral: tuple[Any, ...] = ()
    """Values that, like None, ask for nothing. So does False for a switch, unless it is ``on_by_default``."""
    refused: bool = False
    switch: bool = False
    """Its flag takes no value."""
    flags: tuple[str, ...] = ()
    """Its spellings besides ``--its-name``."""
    many: bool = False
    """Its flag takes several values."""
    on_by_default: bool = False

    def judge(self, name: str, value: Any, error: type[AbreastError], once: bool = False) -> None:
        """Raises if the option would change the result, and gives a notice if it is ignored.

        ``once`` is for an option that a program may give with each request.
        """
        if value is None or value in self.neutral or (self.switch and value is False and not self.on_by_default):
            return
        if self.refused:
            is_plain = value is True or name.startswith("-") or isinstance(value, dict)  # a config may hold a password
            shown = name if is_plain else f"{name}={brief(value)}"
            raise error(f"{shown} is not supported: {self.why}.")
        (_notice_once if once else notice)(f"{name} has no effect: {self.why}.")


def ignored(why: str, values: str = "", switches: str = "", lists: str = "", on: str = "") -> dict[str, Foreign]:
    """Each string holds names with spaces between. ``on`` are switches that are on by default."""
    return (
        dict.fromkeys(values.split(), Foreign(why, neutral=(0, "", {}, [])))
        | dict.fromkeys(switches.split(), Foreign(why, switch=True))
        | dict.fromkeys(lists.split(), Foreign(why, neutral=(0, [], set()), many=True))
        | dict.fromkeys(on.split(), Foreign(why, switch=True, on_by_default=True))
    )


def refused(why: str, *neutral: Any, switch: bool = False) -> Foreign:
    return Foreign(why, neutral, refused=True, switch=switch)


def all_refused(why: str, values: str = "", switches: str = "", lists: str = "") -> dict[str, Foreign]:
    """Unless the value is zero or empty."""
    return {name: replace(it, refused=True) for name, it in ignored(why, values, switches, lists).items()}


def with_short_flags(table: dict[str, Foreign], **flags: str) -> dict[str, Foreign]:
    return table | {name: replace(table[name], flags=(flag,)) for name, flag in flags.items()}
