"""Quantized layers and experts on every backend, against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from abreast.program.builder import Builder
from abreast.weights.source import Block, Grouping

from support.programs import LIMITS, MemoryWeights, outputs, prompt_step


class WithCodes(MemoryWeights):
    """The weight named w is quantized."""

    def __init__(self, program, dtype, grouping, extreme):
        super().__init__(program, "f32", {"x.weight": np.ones((40, 1100))} if extreme else None)
        (rows, columns), rng = self._arrays["w.weight"].shape, np.random.default_rng(1)
        shape = rows, grouping.count(columns)
        codes = rng.integers(0, 1 if extreme else 16 if dtype == "i4" else 256, (rows, columns), np.uint8)
        codes[(codes & 0x7F == 0x7F) & (dtype == "f8")] = 1
        scales = rng.standard_normal(shape).astype("f4" if grouping.wide else "f2").astype("f4")
        zeros = rng.integers(
            0, 1 if dtype == "f8" else 16 / grouping.zero_step if dtype == "i4" else 256, shape, np.uint8
        )
        self._kind, self._grouping, self._block = dtype, grouping, Block(0, 0, codes, scales, zeros)
        self._order = rng.permutation(columns) if grouping.order else None
        values = torch.from_numpy(codes).view(torch.float8_e4m3fn).double().numpy() if dtype == "f8" else codes
        groups = np.arange(columns) // grouping.size
        self.matrix = (values - zeros[:, groups] * grouping.zero_step) * scales[:, groups].astype("f8")
        self.matrix = self.matrix if self._order is None else self.matrix[:, np.argsort(self._order)]

    def dtype(self, weight):
        return self._kind if weight.name == "w.weight" else "f32"

    def grouping(self, weight):
        return self._grouping

    def order(self, weight):
        return self._order

    def blocks(self, weight):
        return [self._block] if weight.name == "w.weight" else super().blocks(weight)


@pytest.mark.parametrize(
    ("dtype", "grouping", "columns", "extreme"),
    [
        ("i4", Grouping(16), 37, False),
        ("i4", Grouping(64, zero_step=1 / 16), 4200, False),
        ("i4", Grouping(128, wide=True, order="a"), 300, False),
        ("i8", Grouping(32, order="a"), 1100, False),
        ("i8", Grouping(512, wide=True), 1100, True),  # the largest sum that 32 bits must hold
        ("f8", Grouping(48, wide=True), 1100, False),
    ],
)
def test_a_quantized_layer_for_every_shape_of_tile(start, dtype, grouping, columns, extreme, slow):
    b = Builder()
    b.select(b.linear(b.embed("x", 40, columns), "w", 70, bias=True))
    backend, weights = start(b, source=lambda program: WithCodes(program, dtype, grouping, extreme))
    expected = weights["x.weight"] @ weights.matrix.T + weights["w.bias"]
    for rows in (3, 40) if slow else (1, 2, 3, 4, 5, 6, 7, 40):
        assert np.abs(outputs(backend, prompt_step(rows)) - expected[:rows]).max() < 2e-4 * np.abs(expected).max()


@pytest.mark.parametrize("resident", [1, 0])
@pytest.mark.parametrize("normalise", [False, True])
def test_experts_with_ties_going_to_the_lowest_id(start, normalise, resident, slow):
    b = Builder()
    b.select(b.experts(b.embed("x", 40, 300), "m", ("g", "u", "d"), 21, 3, 70 if slow else 700, "relu", normalise))
    rng = np.random.default_rng(0)
    router, table = rng.integers(-2, 3, (21, 300)) / 16, rng.integers(-2, 3, (40, 300))  # so that sums are exact
    router[14:] = router[:7]
    backend, w = start(b, given={"m.gate.weight": router, "x.weight": table}, limits=replace(LIMITS, resident=resident))
    expected = np.zeros((40, 300))
    for row, x in enumerate(w["x.weight"]):
        scores = (w["m.gate.weight"] * x).sum(1)
        chosen = np.argsort(-scores, kind="stable")[:3]
        for expert in chosen:
            gate, up, down = (w[f"m.experts.{expert}.{part}.weight"] for part in "gud")
            share = np.exp(scores[expert]) / np.exp(scores[chosen] if normalise else scores).sum()
            expected[row] += share * down @ (np.maximum(gate @ x, 0) * (up @ x))
    for rows in (1, 40):
        assert np.abs(outputs(backend, prompt_step(rows)) - expected[:rows]).max() < 1e-5 * np.abs(expected).max()
    assert bool(backend._weights.absent) == (resident == 0)
