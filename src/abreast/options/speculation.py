"""The settings of speculative decoding. The names are vLLM's."""

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Any

from abreast.core.errors import ConfigError, brief, did_you_mean
from abreast.core.notices import notice
from abreast.options.kinds import MAPPING, PATH, TEXT, Kind, check_options, option, tokens, whole

_NGRAM = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_METHODS = ("ngram", "draft_model")
_HEADS = re.compile("eagle|medusa|mlp_speculator|mtp", re.IGNORECASE)
"""In the names of methods that draft from the model's hidden states, and usually in those of their checkpoints."""
_FOR_A_MODEL = "For a draft model, name a small one with the same tokenizer, with method='draft_model'."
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
    max_model_len: int | None = option(None, tokens(2, auto=True), "")

    def __post_init__(self) -> None:
        check_options(self, ConfigError)


def _setting(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    given = {key: each for key, each in MAPPING.convert(value).items() if each is not None}
    method, own = given.pop("method", None), [field.name for field in dataclasses.fields(Speculation)]
    if given.get("model") in _NGRAM:
        del given["model"]
    if problem := _without_effect(method, given.get("model")):
        notice(f"{problem}, so drafts come from n-grams.", _FOR_A_MODEL)
        given = {key: each for key, each in given.items() if key not in ("model", *OF_THE_MODEL)}
    for key in sorted(given.keys() - own):
        notice(f"{key} in speculative_config has no effect.{did_you_mean(key, own)}")
        del given[key]
    for key in () if "model" in given else OF_THE_MODEL:
        if given.pop(key, None):
            notice(f"{key} in speculative_config has no effect without a model.")
    made = speculation(given)
    return {key: getattr(made, key) for key in given}


def _without_effect(method: Any, model: Any) -> str | None:
    """These are no errors, since no way of drafting changes a result."""
    about = f"method={brief(method)} in speculative_config"
    if _HEADS.search(str(method)) or (method is None and _HEADS.search(os.path.basename(str(model)))):
        return f"{about if method else brief(model)} has no effect: no head drafts from the model's hidden states"
    if method not in (None, *_NGRAM, *_METHODS):
        return f"{about} has no effect: it is neither {' nor '.join(_METHODS)}"
    if method in _NGRAM and model:
        return f"the model has no effect with {about}"
    return f"{about} has no model" if method == "draft_model" and not model else None


def speculation(setting: Any) -> Speculation:
    made = Speculation(**({} if isinstance(setting, bool | None) else setting))
    return dataclasses.replace(made, prompt_lookup_min=min(made.prompt_lookup_min, made.prompt_lookup_max))


SPECULATION = Kind(
    "True, False or a dict (JSON in a flag)",
    _setting,
    lambda text: MAPPING.from_text(text.lower() if text in ("True", "False") else text),
)
