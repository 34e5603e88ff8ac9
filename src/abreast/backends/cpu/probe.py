"""Proves freshly loaded kernels against NumPy on a toy program, before they see a user's model."""

from collections.abc import Hashable, Iterator

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu.backend import CpuBackend
from abreast.backends.cpu.target import Target
from abreast.core.errors import BackendError
from abreast.core.step import EDIT, PAGE, PICK, Array, Step
from abreast.core.weights import Block, Weight, from_float32, to_float32
from abreast.program.builder import Builder

_TOKENS, _WIDTH = 19, 40


class _ToyWeights:
    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self.matrix = from_float32(np.sin(np.arange(_WIDTH**2, dtype=np.float32) ** 2).reshape(_WIDTH, -1) / 2, dtype)

    def dtype(self, weight: Weight) -> str:
        return self._dtype

    def identity(self, weight: Weight) -> Hashable:
        return None

    def blocks(self, weight: Weight) -> Iterator[Block]:
        yield Block(0, 0, self.matrix)


def probe(target: Target, dtype: str) -> None:
    """Covers the tuned code: the tiles of the linear layers and of attention, and the conversions that feed them."""
    b = Builder()
    x = b.embed("table", _WIDTH, _WIDTH)
    b.select(b.attention(b.linear(x, "table", _WIDTH), x, x, _WIDTH))
    source = _ToyWeights(dtype)
    backend = CpuBackend(b.program(_TOKENS), source, _WIDTH, 1, target)
    try:
        backend.load(Limits(tokens=_TOKENS, head_rows=_TOKENS, context=_TOKENS, pages=3))
        step = _prompt_step()
        backend.run_body(step)
        backend.run_head(step, slice(0, _TOKENS))
        error = np.abs(backend.logits() - _expected(to_float32(source.matrix))).max()
    finally:
        backend.close()
    if not error < 1e-2:
        raise BackendError(f"the {dtype} kernels for {target.name} disagree with NumPy (by {error:.2g})")


def _prompt_step() -> Step:
    order = np.arange(_TOKENS, dtype=np.int32)
    picks = np.zeros(_TOKENS, PICK)
    picks["row"] = order
    starts, tables = np.array([0, _TOKENS], np.int32), np.array([[1, 2]], np.int32)
    nothing = np.zeros((0, 2), np.int32)
    return Step(order, order, order + PAGE, starts, tables, nothing, picks, np.zeros(0, EDIT), nothing)


def _expected(matrix: Array) -> Array:
    """Through einsum, since a matmul would start the threads of NumPy's BLAS."""
    x = matrix[:_TOKENS]
    weights = np.tril(np.exp(np.einsum("qi,ji,kj->qk", x, matrix, x) / np.sqrt(_WIDTH)))
    result: Array = np.einsum("qk,kj->qj", weights / weights.sum(1, keepdims=True), x)
    return result
