"""Every format that has a group of its own, on every backend, against the gguf package's weights in float64."""

import numpy as np
import pytest

from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cpu.forms import FORMS
from abreast.backends.cpu.weights.fixed_point import FixedPoint, forms
from abreast.backends.cpu.weights.packing import packed_bytes
from abreast.backends.made_up_weights import MadeUpWeights
from abreast.program.builder import Builder
from abreast.program.ops import Embed
from abreast.weights.source import dequantize
from abreast.weights.view import Weight

from support.ggml import BLOCK_TYPES, random_rows, widened
from support.programs import LIMITS, MemoryWeights, outputs, prompt_step

WIDTH, DEPTH, TOKENS = 70, 2304, 23
"""Several rows take the inputs in more than one block."""
FAST = ["Q4_K"]
SLOW = ["Q4_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"]
"""Together they have every plane, kind of scale and kind of offset. A kernel takes seconds to compile."""


class WithBlocks(MemoryWeights):
    """The tensor named w holds random blocks, and may stack experts."""

    def __init__(self, program, kind, given, shuffled=False):
        super().__init__(program, "f32", given)
        shape = self._arrays["w"].shape
        self._kind, self._raw = kind, random_rows(kind, np.prod(shape[:-1]), shape[-1])
        self._order = np.random.default_rng(0).permutation(shape[-1]) if shuffled else None
        self.matrix = widened(kind, self._raw).reshape(shape).astype(np.float64)
        self.matrix = self.matrix[..., np.argsort(self._order)] if shuffled else self.matrix

    def dtype(self, weight):
        return self._kind.dtype if weight.name == "w" else "f32"

    def grouping(self, weight):
        return self._kind.grouping(None if self._order is None else "shuffled")

    def order(self, weight):
        return self._order

    def blocks(self, weight):
        if weight.name != "w":
            return super().blocks(weight)
        return [self._kind.block(self._raw[(weight.expert or 0) * WIDTH :][weight.rows])]


def loaded(start, kind, b, name, given=None, dtype="auto", **options):
    """The backend, its source, and the share of the largest result by which one may be off."""
    made = []

    def source(program):
        made.append(WithBlocks(program, BLOCK_TYPES[name], given, **options))
        return FixedPoint.of(made[0], program, forms(Target.host(), dtype)) if kind.startswith("cpu") else made[0]

    backend, held = start(b, source=source)
    return backend, made[0], 2e-2 if held.dtype(Weight.whole("w", 1)).endswith("+bytes") else 2e-4


def check_experts(start, kind, slow, name, **options):
    b, x = Builder(), np.random.default_rng(0).standard_normal((TOKENS, DEPTH))
    x[0], x[1], x[2, 5] = 1, -1, 40  # with random codes, some step is near the largest sum
    routing = b.route(b.embed("scores", TOKENS, 2), 1, normalise=True)
    matrices = [Weight.whole("w", 2, WIDTH, DEPTH, expert=index) for index in range(2)]
    biases = tuple(Weight.whole(f"bias {index}", WIDTH) for index in range(2))
    rows = b.dispatch(b.embed("x", TOKENS, DEPTH), routing)
    b.select(b.mix(b.experts(rows, routing, matrices, biases=biases), routing))
    chosen = (np.arange(TOKENS) > 17).astype(int)
    given = {"x.weight": x, "scores.weight": np.eye(2)[chosen]}
    backend, weights, tolerance = loaded(start, kind, b, name, given, **options)
    products = np.einsum("ti,toi->to", weights["x.weight"], weights.matrix[chosen])
    whole = outputs(backend, prompt_step(TOKENS))
    error = np.abs(whole - products - np.array([weights[f"bias {index}"] for index in chosen]))
    assert (error.max(1) < tolerance * np.abs(products).max(1)).all()
    for count in (*range(1, 10), 15, 16) if kind.startswith("cpu") else ():
        assert np.array_equal(outputs(backend, prompt_step(count)), whole[:count])


@pytest.mark.parametrize("name", [*FAST, *(pytest.param(it, marks=pytest.mark.slow) for it in SLOW)])
def test_experts_with_biases_in_every_shape_of_tile(start, kind, slow, name):
    if kind not in ("cpu", "torch", "triton"):
        pytest.skip("portable code takes inputs of 16 bits")
    check_experts(start, kind, slow, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q3_K", "Q5_1"])
def test_inputs_of_16_bits_and_columns_in_another_order(start, kind, slow, name):
    check_experts(start, kind, slow, name, dtype="float32", shuffled=True)


@pytest.mark.parametrize(
    "name", [*FAST, *(pytest.param(it, marks=pytest.mark.slow) for it in ("Q2_K", "Q6_K", "MXFP4"))]
)
def test_a_table_gives_its_rows_exactly(start, kind, name):
    if kind not in ("cpu", "torch"):
        pytest.skip("these have no kernel of their own for it")
    b = Builder()
    b.select(b.emit(Embed, 512, Weight.whole("w", WIDTH, 512), "tokens"))
    backend, weights, _ = loaded(start, kind, b, name)
    assert np.array_equal(outputs(backend, prompt_step(WIDTH)), weights.matrix)


@pytest.mark.parametrize("stored", BLOCK_TYPES.values(), ids=BLOCK_TYPES)
def test_packed_weights_are_as_small_as_the_file_and_the_self_test_can_make_them_up(stored):
    b = Builder()
    b.select(b.emit(Embed, 1024, weight := Weight.whole("w", 64, 1024), "tokens"))
    source = WithBlocks(b.program(LIMITS.context), stored, None)
    assert stored.dtype in FORMS and 8 * packed_bytes(weight, source) / (64 * 1024) <= stored.bits_held + 0.02
    made_up, weight = MadeUpWeights(source), weight.of_inputs(0, 200)
    (block,) = made_up.blocks(weight)
    assert np.array_equal(dequantize(block, stored.grouping(), stored.dtype), made_up.values(weight))
