"""Token ids cut, padded and wrapped as transformers' tokenizers do it."""

import importlib
from typing import Any

from abreast.core.errors import RequestError
from abreast.options.kinds import choice, whole

SHAPE_OPTIONS = ("truncation", "max_length", "padding", "return_tensors")
_TENSORS = {"np": ("numpy", "array"), "pt": ("torch", "tensor")}


class Encoding(dict[str, Any]):
    """Read as ``encoding["input_ids"]`` or ``encoding.input_ids``."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def arrange(
    rows: list[list[int]],
    lone: bool,
    tokenizer: Any,
    *,
    truncation: bool | str | None = None,
    max_length: int | None = None,
    padding: bool | str = False,
    return_tensors: str | None = None,
) -> Encoding:
    limit = tokenizer.model_max_length if max_length is None else whole(1).check("max_length", max_length, RequestError)
    pads = padding not in (False, "do_not_pad")
    if truncation not in (None, False, "do_not_truncate") or (truncation is None and max_length and not pads):
        rows = [row[-limit:] if tokenizer.truncation_side == "left" else row[:limit] for row in rows]
    masks = [[1] * len(row) for row in rows]
    if pads:
        filler = tokenizer.convert_tokens_to_ids(tokenizer.pad_token) if tokenizer.pad_token else None
        if filler is None:
            raise RequestError("padding needs a pad token. Set tokenizer.pad_token = tokenizer.eos_token.")
        width = limit if padding == "max_length" and limit < 2**31 else max(map(len, rows), default=0)
        left = tokenizer.padding_side == "left"
        rows, masks = _padded(rows, filler, width, left), _padded(masks, 0, width, left)
    if return_tensors is None:
        return Encoding(input_ids=rows[0] if lone else rows, attention_mask=masks[0] if lone else masks)
    if len({len(row) for row in rows}) > 1:
        raise RequestError("return_tensors needs rows of one length. Pass padding=True.")
    module, name = _TENSORS[choice(*_TENSORS).check("return_tensors", return_tensors, RequestError)]
    make = getattr(importlib.import_module(module), name)
    return Encoding(input_ids=make(rows), attention_mask=make(masks))


def _padded(rows: list[list[int]], filler: int, width: int, left: bool) -> list[list[int]]:
    return [[filler] * (width - len(row)) + row if left else row + [filler] * (width - len(row)) for row in rows]
