"""The settings of speculative decoding. The names are vLLM's."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.options.kinds import MAPPING, Kind, check_options, option, whole


@dataclass(frozen=True)
class Speculation:
    num_speculative_tokens: int = option(15, whole(1, 1024), "")
    prompt_lookup_min: int = option(2, whole(1, 1024), "")
    prompt_lookup_max: int = option(8, whole(1, 1024), "")

    def __post_init__(self) -> None:
        check_options(self, ConfigError)


def _setting(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    given, own = MAPPING.convert(value), {field.name for field in dataclasses.fields(Speculation)}
    for key in sorted(given.keys() - own):
        if given[key] not in (None, "ngram", "[ngram]"):
            notice(f"{key} in speculative_config has no effect: drafts come from n-grams of the context.")
    settings = {key: given[key] for key in given.keys() & own}
    speculation(settings)
    return settings


def speculation(setting: Any) -> Speculation:
    made = Speculation(**({} if isinstance(setting, bool | None) else setting))
    return dataclasses.replace(made, prompt_lookup_min=min(made.prompt_lookup_min, made.prompt_lookup_max))


SPECULATION = Kind(
    "True, False or a dict (JSON in a flag)",
    _setting,
    lambda text: MAPPING.from_text(text.lower() if text in ("True", "False") else text),
)
