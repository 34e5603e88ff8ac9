"""A GGUF file as a source of weights, which have the values and the order that the checkpoint gave them."""

import functools
import hashlib
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from abreast.checkpoint.gguf.audit import Layout
from abreast.checkpoint.gguf.header import AGAIN, GgufTensor
from abreast.checkpoint.gguf.rows import raw_rows, widened
from abreast.checkpoint.quantized.ggml import NotFinite
from abreast.checkpoint.quantized.matrix import damaged
from abreast.checkpoint.stored import all_finite, sample_digest, stamp_of_files
from abreast.core.errors import CheckpointError
from abreast.core.step import Array
from abreast.weights.source import STORAGE, Block, Grouping, WeightSource, rows_per_block
from abreast.weights.view import Weight


class _Rows(NamedTuple):
    """A view as some rows of one tensor."""

    tensor: GgufTensor
    rows: Array
    inputs: range


def _within_one_part(weight: Weight, rows: Array, keys: GgufTensor, values: GgufTensor) -> _Rows | None:
    """For a view of latent attention's ``kv_b_proj``: one head's keys transposed, or rows that make values."""
    (_, latent, key_dim), value_dim = keys.shape, values.shape[1]
    if weight.swapped:
        head, first = divmod(weight.inputs.start, key_dim + value_dim)
        inputs = range(first, first + weight.columns)
        return _Rows(keys, head * latent + rows, inputs) if inputs.stop <= key_dim else None
    heads, places = np.divmod(rows, key_dim + value_dim)
    return _Rows(values, heads * value_dim + places - key_dim, weight.inputs) if places.min() >= key_dim else None


def _joined_heads(weight: Weight, keys: GgufTensor, values: GgufTensor) -> Array:
    """Any rows of ``kv_b_proj``, in float32."""
    (run, own), period = weight.stored_rows(), keys.shape[2] + values.shape[1]
    heads = range(run.start // period, (run.stop - 1) // period + 1)
    rows = np.vstack([it for head in heads for it in (widened(keys.part(head, 1)).T, widened(values.part(head, 1)))])
    return rows[run.start % period :][: len(run)][own, weight.inputs.start : weight.inputs.stop]


class GgufWeights(WeightSource):
    def __init__(
        self, origin: str, layouts: Mapping[tuple[str, int | None], Layout], tensors: Mapping[str, GgufTensor]
    ) -> None:
        self.origin, self._layouts, self._tensors = origin, layouts, tensors
        self._stamp = stamp_of_files(tensors.values())

    def _layout(self, weight: Weight) -> Layout:
        return self._layouts[weight.name, weight.expert]

    def _as_stored(self, weight: Weight) -> GgufTensor | None:
        """The tensor whose type the view keeps. Any other view is given in float32."""
        layout = self._layout(weight)
        if weight.precise or not weight.is_matrix or (weight.swapped and not layout.by_head):
            return None
        if len(layout.parts) == 1:
            tensor, inputs = layout.parts[0], weight.inputs
        elif len(found := self._located(weight)) == 1:
            tensor, _, inputs = found[0][1]
        else:
            return None
        return tensor if inputs.start % tensor.kind.size == inputs.stop % tensor.kind.size == 0 else None

    def dtype(self, weight: Weight) -> str:
        return tensor.dtype if (tensor := self._as_stored(weight)) else "f32"

    def identity(self, weight: Weight) -> Hashable:
        first = self._layout(weight).parts[0]
        return weight.under(f"{first.name}@{first.offset}")

    def grouping(self, weight: Weight) -> Grouping:
        tensor, order = self._as_stored(weight), self.order(weight)
        assert tensor
        return tensor.kind.grouping(None if order is None else hashlib.sha256(order.tobytes()).hexdigest())

    def order(self, weight: Weight) -> Array | None:
        columns = self._layout(weight).columns
        if columns is None or self.dtype(weight) in STORAGE or (np.diff(columns) == 1).all():
            return None
        return np.argsort(columns)

    def _located(self, weight: Weight) -> list[tuple[Array, _Rows]]:
        """For each tensor that has some of the view's rows: which those are, and where it has them."""
        layout, (run, own) = self._layout(weight), weight.stored_rows()
        rows = np.arange(run.start, run.stop)[own]
        if layout.by_head:
            within = _within_one_part(weight, rows, *layout.parts)
            return [(rows >= 0, within)] if within else []
        rows, found = rows if layout.rows is None else layout.rows[rows], []
        for part in layout.parts:
            if (inside := (rows >= 0) & (rows < part.rows)).any():
                found.append((inside, _Rows(part, rows[inside], weight.inputs)))
            rows = rows - part.rows
        return found

    def blocks(self, weight: Weight) -> Iterator[Block]:
        if not weight.is_matrix:
            yield Block(0, 0, self._vector(weight))
            return
        layout, dtype, is_stored = self._layout(weight), self.dtype(weight), self._as_stored(weight) is not None
        if weight.swapped and not is_stored:
            run, own = weight.stored_rows()
            outputs = weight.stored.T.part(weight.inputs.start, weight.inputs.stop).in_float32()
            for row, _, values, *_ in self.blocks(outputs):
                yield Block(0, row, values.T[run.start : run.stop][own])
            return
        step = rows_per_block(max(weight.columns, layout.parts[0].shape[-1])) * (1 if dtype in STORAGE else 4)
        for start in range(0, len(weight.rows), step):
            part = weight.part(start, start + step)
            yield self._stored_block(part, start) if is_stored else Block(start, 0, self._floats(part))

    def _stored_block(self, weight: Weight, start: int) -> Block:
        ((_, (tensor, rows, inputs)),) = self._located(weight)
        kind, raw = tensor.kind, raw_rows(tensor, rows)
        if tensor.dtype not in STORAGE:
            assert len(inputs) == tensor.shape[-1] or self.order(weight) is None, "a view cuts a group"
            raw = raw[:, inputs.start // kind.size * kind.bytes : inputs.stop // kind.size * kind.bytes]
        try:
            block: Block = kind.block(raw, start)
        except NotFinite:
            raise damaged(tensor) from None
        if tensor.dtype not in STORAGE:
            return block
        if not all_finite(block.values, tensor.dtype):
            raise damaged(tensor)
        return block._replace(values=self._of_inputs(weight, block.values, inputs))

    def _floats(self, weight: Weight) -> Array:
        if (layout := self._layout(weight)).by_head:
            return _joined_heads(weight, *layout.parts)
        values = np.empty((len(weight.rows), weight.columns), np.float32)
        for inside, (tensor, rows, inputs) in self._located(weight):
            values[inside] = self._of_inputs(weight, widened(tensor, rows), inputs)
        return values

    def _of_inputs(self, weight: Weight, values: Array, inputs: range) -> Array:
        columns, cut = self._layout(weight).columns, slice(inputs.start, inputs.stop)
        return values[:, cut] if columns is None else values.take(columns[cut], 1)

    def _vector(self, weight: Weight) -> Array:
        """The converter has added ``weight.plus`` already, and has stored -exp(A_log) in place of A_log."""
        layout, (run, own) = self._layout(weight), weight.stored_rows()
        values = np.concatenate([widened(part).ravel() for part in layout.parts])
        if weight.name.endswith("A_log"):
            if (values > 0).any():
                raise CheckpointError(f"{layout.parts[0].name} in {self.origin} has a rate of decay below 0. {AGAIN}")
            values = np.log(np.maximum(-values.astype(np.float64), 1e-45)).astype(np.float32)
        return (values if layout.rows is None else values[layout.rows])[run.start : run.stop][own][:, None]

    def read_rows(self, table: Weight, ids: Array) -> Array:
        (tensor,) = self._layout(table).parts
        if self.dtype(table) == tensor.dtype and tensor.dtype in STORAGE:
            return raw_rows(tensor, ids).view(STORAGE[tensor.dtype])
        return widened(tensor, ids)

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        return sample_digest(self._tensors.items()).hexdigest()[:12]

    def stamp(self) -> str:
        return self._stamp
