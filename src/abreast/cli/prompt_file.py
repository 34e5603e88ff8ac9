"""Reads a JSONL file of prompts. All of it is checked before the model loads."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from abreast.api.sampling_params import SamplingParams
from abreast.cli.flags import reply_params
from abreast.core.errors import AbreastError, ConfigError, RequestError, brief, did_you_mean
from abreast.core.notices import notice
from abreast.options.foreign import SAMPLING_OPTIONS
from abreast.system.files import read_user_text

PROMPT_KEYS = {"prompt": str, "messages": list, "prompt_token_ids": list}
RESULT_KEYS = {"outputs", "num_prompt_tokens", "error"}
"""Dropped from a line, so that failed results can be run again."""
_SAMPLING_KEYS = {field.name for field in dataclasses.fields(SamplingParams)} | SAMPLING_OPTIONS.keys()
_MAX_SHOWN = 5


class Item(NamedTuple):
    line: int
    fields: dict[str, Any]

    @property
    def sampling(self) -> dict[str, Any]:
        return {key: value for key, value in self.fields.items() if key in _SAMPLING_KEYS and value is not None}


def read_prompt_file(path: Path, defaults: Mapping[str, Any]) -> list[Item]:
    text = read_user_text(path)
    items, faults = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):  # concatenated files each keep their byte-order mark
            try:
                items.append(Item(number, _fields(line)))
                reply_params({}, {**defaults, **items[-1].sampling})
            except AbreastError as error:
                faults.append(f"Line {number}: {error}")
    if faults and text.lstrip().startswith(("[", "{\n")):
        raise ConfigError(f"{path} is not JSON lines. Write one object a line, as `jq -c '.[]'` does from a list.")
    if faults:
        rest = f" {len(faults) - _MAX_SHOWN} more lines are wrong." if len(faults) > _MAX_SHOWN else ""
        raise ConfigError(f"{path} cannot be run. {' '.join(faults[:_MAX_SHOWN])}{rest}")
    if not items:
        raise ConfigError(f'{path} holds no prompts. Write one a line, such as {{"prompt": "Hello"}}.')
    known = {*_SAMPLING_KEYS, *PROMPT_KEYS, *RESULT_KEYS, "id"}
    for key in sorted({key for item in items for key in item.fields} - known):
        notice(f"the field {key!r} is only copied to the results.{did_you_mean(key, _SAMPLING_KEYS)}")
    return items


def _finite(text: str) -> float:
    if math.isinf(float(text)):
        raise RequestError(f"the number {brief(text)} is too large for a float. Write it as a string.")
    return float(text)


def _fields(line: str) -> dict[str, Any]:
    try:
        # pandas writes an empty cell as NaN, which the strict JSON of the results could not hold. It becomes null.
        value = json.loads(line, strict=False, parse_constant=lambda _: None, parse_float=_finite)
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        where = f" ({error.msg}: column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
        raise RequestError(f'it is not JSON{where}. Write it like {{"prompt": "Hello"}}.') from None
    fields = {"prompt": value} if isinstance(value, str) else value
    present = [key for key in PROMPT_KEYS if fields.get(key) is not None] if isinstance(fields, dict) else []
    if len(present) != 1:
        raise RequestError(f"it needs exactly one of {', '.join(PROMPT_KEYS)}, and is {brief(value)}.")
    prompt, kind = fields[present[0]], PROMPT_KEYS[present[0]]
    if not isinstance(prompt, kind) or not prompt:
        raise RequestError(f"{present[0]} must be a {'string' if kind is str else 'list'} that is not empty.")
    return dict(fields)
