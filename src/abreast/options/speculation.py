"""The settings of speculative decoding. The names are vLLM's."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from abreast.core.errors import ConfigError, brief, did_you_mean
from abreast.core.notices import notice
from abreast.options.kinds import MAPPING, PATH, TEXT, Kind, check_options, option, whole

_NGRAM = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_METHODS = ("ngram", "draft_model")
HEADS = re.compile("eagle|medusa|mlp_speculator|mtp", re.IGNORECASE)
"""In the names of methods that draft from the model's hidden states, and usually in those of their checkpoints."""
WITHOUT_HEADS = "Name a small model with the same tokenizer as its model, or leave out both for drafts from n-grams."
OF_THE_MODEL = ("quantization", "revision", "load_format", "max_model_len")


@dataclass(frozen=True)
class Speculation:
    num_speculative_tokens: int = option(15, whole(1, 1024), "")
    prompt_lookup_min: int = option(2, whole(1, 1024), "")
    prompt_lookup_max: int = option(8, whole(1, 1024), "")
    model: str | None = option(None, PATH, "")
    quantization: str | None = option(None, TEXT, "")
    revision: str | None = option(None, TEXT, "")
    load_format: str | None = option(None, TEXT, "")
    max_model_len: int | None = option(None, whole(2), "")

    def __post_init__(self) -> None:
        check_options(self, ConfigError)


def _setting(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    given = {key: each for key, each in MAPPING.convert(value).items() if each is not None}
    method, own = given.pop("method", None), [field.name for field in dataclasses.fields(Speculation)]
    if given.get("model") in _NGRAM:
        del given["model"]
    _check_method(method, "model" in given)
    if method in _NGRAM and given.pop("model", None):
        notice(f"model in speculative_config has no effect with method={method!r}.", "Leave out method to use it.")
    for key in sorted(given.keys() - own):
        notice(f"{key} in speculative_config has no effect.{did_you_mean(key, own)}")
        del given[key]
    for key in () if "model" in given else OF_THE_MODEL:
        if given.pop(key, None):
            notice(f"{key} in speculative_config has no effect without a model.")
    made = speculation(given)
    return {key: getattr(made, key) for key in given}


def _check_method(method: Any, has_model: bool) -> None:
    about = f"method={brief(method)} in speculative_config"
    if HEADS.search(str(method)):
        raise ConfigError(f"{about} is not supported: no head drafts from the model's hidden states. {WITHOUT_HEADS}")
    if method not in (None, *_NGRAM, *_METHODS):
        raise ConfigError(
            f"{about} is not supported. Use {' or '.join(_METHODS)}.{did_you_mean(str(method), _METHODS)}"
        )
    if method == "draft_model" and not has_model:
        raise ConfigError(f"{about} needs a model. Name a small one with the same tokenizer.")
    if method == "suffix":
        notice(f"{about} is taken as ngram.")


def speculation(setting: Any) -> Speculation:
    made = Speculation(**({} if isinstance(setting, bool | None) else setting))
    return dataclasses.replace(made, prompt_lookup_min=min(made.prompt_lookup_min, made.prompt_lookup_max))


SPECULATION = Kind(
    "True, False or a dict (JSON in a flag)",
    _setting,
    lambda text: MAPPING.from_text(text.lower() if text in ("True", "False") else text),
)
