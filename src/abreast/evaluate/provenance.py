"""How a run was asked for, without any secret."""

import re
import shlex
from collections.abc import Iterable, Sequence

from abreast.evaluate.model_specs import ModelSpec

_SECRET_FLAG = re.compile(r"--(?:judge[-_])?api[-_]key|--hf[-_]token")
_SECRET_PAIR = re.compile(r"""(\b(?:hf[-_]token|token|api[-_]key)['"]?\s*[=:]\s*['"]?)[^\s,'"}]+""")
_SHORTEST_SECRET = 8
"""A shorter one, such as x or EMPTY, may be a part of other words."""


def without_secret(text: str, secret: str) -> str:
    apart = r"(?<!\w){}(?!\w)" if len(secret) < _SHORTEST_SECRET else "{}"
    return re.sub(apart.format(re.escape(secret)), "***", text) if secret else text


def command_of(arguments: Sequence[str], specs: Iterable[ModelSpec]) -> str:
    secrets = [it for spec in specs for it in (spec.config.hf_token, spec.endpoint and spec.endpoint.key)]
    words = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        for secret in secrets:
            word = word.replace(secret, "***") if isinstance(secret, str) and len(secret) >= _SHORTEST_SECRET else word
        flag, equals, _ = word.partition("=")
        word = f"{flag}=***" if equals and _SECRET_FLAG.fullmatch(flag) else _SECRET_PAIR.sub(r"\1***", word)
        words.append("***" if _SECRET_FLAG.fullmatch(before) and not word.startswith("--") else word)
    return shlex.join(["abreast", *words])
