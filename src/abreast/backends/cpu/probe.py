"""Proves freshly loaded kernels against NumPy on a toy program, before they see a user's model."""

from collections.abc import Hashable, Iterator

import numpy as np

from abreast.backends.base import Limits
from abreast.backends.cpu.abi import FIXED
from abreast.backends.cpu.backend import CpuBackend, kernels_of
from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cpu.narrow import narrowed
from abreast.backends.cpu.weights.fixed_point import FixedPoint
from abreast.core.errors import BackendError
from abreast.core.step import EDIT, PAGE, PICK, Array, Step
from abreast.program.builder import Builder
from abreast.program.program import Program
from abreast.weights.source import QUANTIZED, Block, Grouping, WeightSource, from_float32, to_float32
from abreast.weights.view import Weight

_TOKENS, _WIDTH = 19, 40
_GROUPING = Grouping(16)


class _ToyWeights(WeightSource):
    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        waves = np.sin(np.arange(_WIDTH**2, dtype=np.float32) ** 2).reshape(_WIDTH, -1) / 2
        self.table = self.matrix = waves
        if dtype in QUANTIZED:
            top = 2 ** QUANTIZED[dtype]
            codes = ((waves + 0.5) * (top - 1)).astype(np.uint8) & (0xBF if dtype == "f8" else 0xFF)
            values, zero = (_float8(codes), 0) if dtype == "f8" else (codes, top // 2)
            scale, groups = 0.25 if dtype == "f8" else 1 / top, (_WIDTH, _GROUPING.count(_WIDTH))
            self._block = Block(0, 0, codes, np.full(groups, scale, np.float32), np.full(groups, zero, np.uint8))
            self.matrix = (values.astype(np.float32) - zero) * scale
        else:
            self._block = Block(0, 0, from_float32(waves, dtype))
            self.table = self.matrix = to_float32(self._block.values)

    def dtype(self, weight: Weight) -> str:
        return "f32" if self._dtype in QUANTIZED and weight.name == "table.weight" else self._dtype

    def grouping(self, weight: Weight) -> Grouping:
        return _GROUPING

    def identity(self, weight: Weight) -> Hashable:
        return weight.name

    def blocks(self, weight: Weight) -> Iterator[Block]:
        yield self._block if self.dtype(weight) == self._dtype else Block(0, 0, self.table)


def _float8(codes: Array) -> Array:
    exponent, fraction = (codes >> 3 & 15).astype(np.int32), (codes & 7) / 8
    values: Array = np.where(exponent, np.ldexp(1 + fraction, exponent - 7), fraction / 64) * np.where(
        codes & 128, -1, 1
    )
    return values


def _toy(dtype: str) -> tuple[_ToyWeights, Program, WeightSource]:
    b = Builder()
    x = b.embed("table", _WIDTH, _WIDTH)
    b.select(b.attention(b.linear(x, "matrix", _WIDTH), x, x, _WIDTH))
    toy, program = _ToyWeights("f32" if dtype in FIXED else dtype), b.program(_TOKENS)
    return toy, program, FixedPoint(toy, program, {"f32": dtype} if dtype in FIXED else {})


def probe_kernels(dtype: str) -> set[str]:
    _, program, source = _toy(dtype)
    return kernels_of(narrowed(program, source), source)


def probe(target: Target, dtype: str) -> None:
    """Covers the tuned code: the tiles of the linear layers and of attention, and the conversions that feed them."""
    toy, program, source = _toy(dtype)
    backend = CpuBackend(program, source, _WIDTH, 1, target)
    try:
        backend.load(Limits(tokens=_TOKENS, head_rows=_TOKENS, context=_TOKENS, pages=3))
        step = _prompt_step()
        backend.run_body(step)
        backend.run_head(step, slice(0, _TOKENS))
        error = np.abs(backend.logits() - _expected(toy.table[:_TOKENS], toy.matrix)).max()
    finally:
        backend.close()
    if not error < (3e-2 if dtype == "q4" else 1e-2):  # its own rounding makes 1e-2
        raise BackendError(f"the {dtype} kernels for {target.name} disagree with NumPy (by {error:.2g})")


def _prompt_step() -> Step:
    order = np.arange(_TOKENS, dtype=np.int32)
    picks = np.zeros(_TOKENS, PICK)
    picks["row"] = order
    starts, tables = np.array([0, _TOKENS], np.int32), np.array([[1, 2]], np.int32)
    nothing = np.zeros((0, 2), np.int32)
    return Step(order, order, order + PAGE, starts, tables, nothing, picks, np.zeros(0, EDIT), nothing)


def _expected(x: Array, matrix: Array) -> Array:
    """Through einsum, since a matmul would start the threads of NumPy's BLAS."""
    weights = np.tril(np.exp(np.einsum("qi,ji,kj->qk", x, matrix, x) / np.sqrt(_WIDTH)))
    result: Array = np.einsum("qk,kj->qj", weights / weights.sum(1, keepdims=True), x)
    return result
