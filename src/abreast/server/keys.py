"""The API keys of ``abreast serve``, from its flags or its variables. No message here shows a key."""

import itertools
import os
import re
from collections.abc import Collection, Sequence

from abreast.core.errors import ConfigError
from abreast.core.notices import notice
from abreast.options.names import SHORT_NAMES

_HUB_ID_OR_PATH = re.compile(r"[\w.:~-]*/[\w./:~-]+")
_RANDOM_BASE64 = re.compile(r"(?=.*[A-Z])(?=.*[a-z])[A-Za-z0-9/]{20,}")
"""Such a key can have a slash, as a Hub id has."""
_WITHOUT_OWNER = re.compile(r"distilgpt2|gpt2(-medium|-large|-xl)?")
"""The Hub's old ids without an owner, as far as they generate text here."""
_EXAMPLE = "as in `abreast serve MODEL --api-key KEY1 KEY2`"
_UNCLEAR = f"A word after --api-key could be a key or a model. Name the model first, {_EXAMPLE}."


def keys_and_models(flags: Sequence[Sequence[str]], has_model: bool) -> tuple[list[str], list[str]]:
    """Sorts the words that follow each ``--api-key``.

    The first is a key. Further ones are keys as in vLLM, or the models of ``abreast serve --api-key KEY MODEL``. A key
    that was taken for a model would be printed and sent to the Hub, so what is unclear is refused.
    """
    keys, models = list[str](), list[str]()
    for first, *more in flags:
        count = next((index for index, word in enumerate(more) if _looks_like_model(word)), len(more))
        own, is_model = more[count:], _is_known_model if count else _looks_like_model
        if own and (has_model or models or not all(map(is_model, own))):
            raise ConfigError(
                f"Word {count + 2} after --api-key looks like a model, but stands among the keys. Name all models "
                f"first, {_EXAMPLE}. If it is a key, give it an --api-key of its own."
            )
        keys += [first, *more[:count]]
        models += own
    if not (has_model or models):
        if any(len(words) > 1 for words in flags):
            raise ConfigError(_UNCLEAR)
        if any(map(_looks_like_model, keys)):  # `--api-key $KEY MODEL` becomes this if the variable is empty
            notice("the value of --api-key looks like a model, and is used as a key.", "Check that a key was given.")
    return keys, models


def check_joined_flags(command_line: Sequence[str], models: Collection[str]) -> None:
    """``--api-key=KEY1 KEY2`` gives the flag one word, and so would make the next a model."""
    for flag, word in itertools.pairwise(command_line):
        if re.match("--api[-_]key=", flag) and word in models and not _looks_like_model(word):
            raise ConfigError(_UNCLEAR)


def _looks_like_model(word: str) -> bool:
    is_random = word.startswith("sk-") or _RANDOM_BASE64.fullmatch(word)
    return _is_known_model(word) or word.endswith(".gguf") or bool(_HUB_ID_OR_PATH.fullmatch(word) and not is_random)


def _is_known_model(word: str) -> bool:
    """Decided without the network."""
    from abreast.checkpoint.gguf import ollama

    is_local = os.path.exists(os.path.expanduser(word)) or _is_downloaded(word) or bool(ollama.tags(word))
    is_named = word.lower().partition(":")[0] in SHORT_NAMES or bool(_WITHOUT_OWNER.fullmatch(word))
    return is_local or is_named or word.lstrip().startswith("{")


def _is_downloaded(word: str) -> bool:
    from huggingface_hub.constants import HF_HUB_CACHE

    return os.path.isdir(os.path.join(HF_HUB_CACHE, f"models--{word.replace('/', '--')}", "snapshots"))


def chosen_keys(flagged: Sequence[str]) -> list[str]:
    """As in vLLM, the variables count only if no flag gives a key."""
    listed = re.split(r"[,\s]+", os.environ.get("ABREAST_API_KEYS", ""))
    variables = [os.environ.get("ABREAST_API_KEY", ""), os.environ.get("VLLM_API_KEY", ""), *listed]
    flagged, variables = ([key.strip() for key in keys if key.strip()] for keys in (flagged, variables))
    if flagged and set(variables) - set(flagged):
        notice("the API keys in the environment are not accepted, since --api-key is given.")
    if any(re.search("[, ]", key) for key in flagged or variables):
        notice("an API key has a comma or a space, and counts as one key.", "For a list, use ABREAST_API_KEYS.")
    return flagged or variables
