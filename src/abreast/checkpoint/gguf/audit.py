"""Matches a program's weights to a GGUF file's tensors, before anything is allocated."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from abreast.checkpoint.audit import some
from abreast.checkpoint.gguf import orders
from abreast.checkpoint.gguf.architectures import Architecture
from abreast.checkpoint.gguf.header import GgufTensor
from abreast.checkpoint.gguf.metadata import FACTOR_TENSORS, Settings
from abreast.checkpoint.gguf.names import WITHIN, stored_name
from abreast.checkpoint.gguf.orders import Order
from abreast.core.errors import CheckpointError
from abreast.core.step import Array
from abreast.weights.view import TensorNames, Weight

_IN_LAYER = re.compile(r"(blk\.(\d{1,9})\.)(.*?)(\.weight|\.bias|)")


@dataclass(frozen=True, eq=False)
class Layout:
    """How the file holds one of a checkpoint's matrices, as outputs by inputs, or one of its vectors."""

    parts: tuple[GgufTensor, ...]
    """One below the other."""
    rows: Array | None = None
    """For each of the checkpoint's rows, or each value of a vector, its place in those."""
    columns: Array | None = None
    by_head: bool = False
    """The parts are latent attention's two. The first has each head's matrix for its key, transposed."""


class _Misfit(Exception):
    pass


class Audit:
    def __init__(self, path: Path, tensors: Mapping[str, GgufTensor], kind: Architecture, settings: Settings) -> None:
        self._path, self._tensors, self._kind, self._settings = path, tensors, kind, settings
        self._used: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._orders: dict[tuple[Order, int], Array] = {}

    def layouts(
        self, weights: Iterable[Weight], names: TensorNames, predicting: range
    ) -> dict[tuple[str, int | None], Layout]:
        """By name and expert. Fills every weight and accounts for every tensor, or reports all faults together.

        The layers that are ``predicting`` further tokens are not used.
        """
        found, faults, ties = {}, [], dict(names.ties)
        for key, weight in {(it.name, it.expert): it for it in weights}.items():
            try:
                found[key] = self._layout(weight, ties.get(weight.name, weight.name))
            except _Misfit as misfit:
                faults.append(str(misfit))
        unused = (stored_name(it.replace(".*", ".weight"), self._kind.renamed) for it in (*names.unused, *ties))
        spare = {*FACTOR_TENSORS, *(name for it in unused for choice in it.choices for name in choice)}
        for name, tensor in self._tensors.items() if not faults else ():
            predicts = (place := _IN_LAYER.fullmatch(name)) and int(place[2]) in predicting
            if sum(self._used[name].values()) != tensor.size and name not in spare and not predicts:
                faults.append(f"holds the extra tensor {name}")
        if faults:
            listed = some(list(dict.fromkeys(faults)))
            raise CheckpointError(
                f"{self._path} does not fit the model that its settings describe: it {listed}. "
                "Download it again, or use a file that llama.cpp's own converter wrote."
            )
        return found

    def _layout(self, weight: Weight, name: str) -> Layout:
        module, choices, expert = stored_name(name, self._kind.renamed)
        whole = weight.stored.T if weight.swapped else weight.stored
        expert = weight.expert if expert is None else expert
        rows, width = len(whole.rows), whole.columns if weight.is_matrix else None
        if names := next((it for it in choices if all(each in self._tensors for each in it)), None):
            parts = [self._of_expert(self._tensors[each], expert, width) for each in names]
        else:
            parts = [self._within(choices[-1][0] if choices else name, expert, rows, width)]
        for part in parts:
            self._used[part.name][part.offset] = part.size
        if module == "self_attn.kv_b_proj" and len(parts) == 2:
            return self._latent(parts, whole.columns)
        shapes = [part.shape for part in parts]
        fits = all(width is None or (shape[-1] == width and len(shape) <= 2) for shape in shapes)
        if not fits or sum(map(math.prod, shapes)) != rows * (width or 1):
            raise _misshapen(parts, [rows] if width is None else [rows, width])
        order = self._kind.rows.get(module)
        if order is orders.qkvz_by_key_head and len(parts) == 1:  # the first files have it as the checkpoint does
            order = None
        return Layout(tuple(parts), self._order(order, rows), self._order(self._kind.columns.get(module), width or 1))

    def _of_expert(self, stack: GgufTensor, expert: int | None, width: int | None) -> GgufTensor:
        if expert is None:
            return stack
        if len(stack.shape) != (2 if width is None else 3) or expert >= stack.shape[0]:
            raise _Misfit(f"holds {stack.name} with shape {list(stack.shape)}, which is not that of its experts")
        return replace(stack.part(expert, 1), shape=stack.shape[1:])

    def _within(self, name: str, expert: int | None, rows: int, width: int | None) -> GgufTensor:
        place = _IN_LAYER.fullmatch(name)
        joined, where = WITHIN.get(place[3], ("", 0)) if place else ("", 0)
        if not place or (tensor := self._tensors.get(f"{place[1]}{joined}{place[4]}")) is None:
            raise _Misfit(f"lacks {name}")
        tensor = self._of_expert(tensor, expert, width)
        can_cut = len(tensor.shape) == 2 or tensor.kind.size == 1
        if not can_cut or tensor.shape[0] <= rows * max(1, -where):
            raise _Misfit(f"holds {tensor.name} with shape {list(tensor.shape)}, in which {name} has no place")
        return tensor.part(where * rows % tensor.shape[0], rows)

    def _latent(self, parts: list[GgufTensor], latent: int) -> Layout:
        heads, key, value = (self._settings[it] for it in ("num_attention_heads", "qk_nope_head_dim", "v_head_dim"))
        for part, shape in zip(parts, ((heads, latent, key), (heads, value, latent)), strict=True):
            if part.shape != shape:
                raise _misshapen([part], list(shape))
        return Layout(tuple(parts), by_head=True)

    def _order(self, order: Order | None, count: int) -> Array | None:
        if order is not None and (order, count) not in self._orders:
            try:
                self._orders[order, count] = order(self._settings, count)
            except ValueError:
                raise _Misfit(f"has heads that do not divide a tensor's {count} rows") from None
        return None if order is None else self._orders[order, count]


def _misshapen(parts: list[GgufTensor], wanted: list[int]) -> _Misfit:
    held = " and ".join(f"{part.name} with shape {list(part.shape)}" for part in parts)
    return _Misfit(f"holds {held} in place of {wanted}")
