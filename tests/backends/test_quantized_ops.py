"""Quantized layers and experts on every backend, against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from abreast.backends.cpu.weights.fixed_point import FixedPoint
from abreast.program.builder import Builder
from abreast.weights.source import Block, Grouping
from abreast.weights.view import Weight

from support.programs import LIMITS, MemoryWeights, outputs, prompt_step


class WithCodes(MemoryWeights):
    """The weight named w is quantized."""

    def __init__(self, program, dtype, grouping, extreme):
        super().__init__(program, "f32", {"x.weight": np.ones((40, 1100))} if extreme else None)
        (rows, columns), rng = self._arrays["w.weight"].shape, np.random.default_rng(1)
        shape = rows, grouping.count(columns)
        codes = rng.integers(0, 1 if extreme else 16 if dtype == "i4" else 256, (rows, columns), np.uint8)
        codes[::2] |= (15 if dtype == "i4" else 255) if extreme else 0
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


@pytest.mark.parametrize(
    ("dtype", "grouping", "extreme"),
    [
        ("i4", Grouping(128, wide=True, order="a"), False),
        ("i4", Grouping(64), True),  # the largest sum that 16 bits must hold
        pytest.param("i8", Grouping(32), False, marks=pytest.mark.slow),
    ],
)
def test_the_same_against_bytes(start, kind, dtype, grouping, extreme):
    if kind != "cpu":
        pytest.skip("only the tuned kernels of the cpu backend round inputs to bytes")
    b, made = Builder(), []
    b.select(b.linear(b.embed("x", 40, 1100), "w", 70))

    def source(program):
        made.append(WithCodes(program, dtype, grouping, extreme))
        return FixedPoint.of(made[0], program, {f"stored {dtype}": f"{dtype}+bytes"})

    backend, _ = start(b, source=source)
    expected, whole = made[0]["x.weight"] @ made[0].matrix.T, outputs(backend, prompt_step(40))
    assert np.abs(whole - expected).max() < (1e-5 if extreme else 1e-2) * np.abs(expected).max()
    assert all(np.array_equal(outputs(backend, prompt_step(rows)), whole[:rows]) for rows in range(1, 10))


@pytest.mark.parametrize("resident", [1, 0])
@pytest.mark.parametrize("normalise", [False, True])
def test_experts_with_ties_going_to_the_lowest_id(start, normalise, resident, slow):
    b = Builder()
    x, width = b.embed("x", 40, 300), 70 if slow else 700
    routing = b.route(b.linear(x, "m.gate", 21), 3, normalise=normalise)

    def layer(rows, part, outputs):
        names = (f"m.experts.{index}.{part}.weight" for index in range(21))
        biases = tuple(Weight.whole(f"m.experts.{index}.bias", outputs) for index in range(21) if part == "u")
        return b.experts(rows, routing, [Weight.whole(name, outputs, rows.width) for name in names], biases=biases)

    rows = b.dispatch(x, routing)
    inner = b.elementwise("relu(gate) * up", gate=layer(rows, "g", width), up=layer(rows, "u", width))
    b.select(b.mix(layer(inner, "d", 300), routing))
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
            expected[row] += share * down @ (np.maximum(gate @ x, 0) * (up @ x + w[f"m.experts.{expert}.bias"]))
    for rows in (1, 40):
        assert np.abs(outputs(backend, prompt_step(rows)) - expected[:rows]).max() < 1e-5 * np.abs(expected).max()
    assert bool(backend._weights.absent) == (resident == 0)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize(
    ("scoring", "biased", "groups", "kept"),
    [("sigmoid", False, 1, 1), ("sigmoid", True, 4, 2), ("softmax", False, 4, 2), ("softmax", True, 1, 1)],
)
def test_routing_by_scoring_bias_and_groups(start, scoring, biased, groups, kept, normalise):
    """Expert e gives the unit vector e, so the result is each expert's share. A second routing is alive meanwhile."""
    b = Builder()
    scores, ones = b.embed("scores", 30, 20), b.embed("ones", 30, 1)
    settings = {"scoring": scoring, "groups": groups, "kept_groups": kept, "normalise": normalise}
    settings |= {"factor": 2.5, "scales": Weight.whole("scales", 20)} if biased else {}
    routing = b.route(scores, 3, bias=Weight.whole("bias", 20) if biased else None, **settings)
    other = b.route(b.embed("other", 30, 20), 3, normalise=True)
    units = [Weight.whole(f"unit {expert}", 20, 1) for expert in range(20)]
    shares, one = b.mix(b.experts(b.dispatch(ones, routing), routing, units), routing), b.dispatch(scores, other)
    b.select(b.elementwise("x + y - z", x=shares, y=b.mix(one, other), z=scores))
    given = {unit.name: np.eye(20)[:, [expert]] for expert, unit in enumerate(units)}
    backend, w = start(b, given=given | {"ones.weight": np.ones((30, 1))})
    expected = np.zeros((30, 20))
    for row, score in zip(expected, w["scores.weight"], strict=True):
        share = 1 / (1 + np.exp(-score)) if scoring == "sigmoid" else np.exp(score) / np.exp(score).sum()
        merit = share + w["bias"] if biased else share
        best = [sum(sorted(part)[-2:]) if biased else max(part) for part in np.split(merit, groups)]
        allowed = [expert for expert in range(20) if best[expert * groups // 20] >= sorted(best)[-kept]]
        chosen = sorted(allowed, key=lambda expert: -merit[expert])[:3]
        row[chosen] = share[chosen] / (share[chosen].sum() if normalise else 1)
        row *= 2.5 * w["scales"] if biased else 1
    assert np.abs(outputs(backend, prompt_step(30)) - expected).max() < 1e-5
