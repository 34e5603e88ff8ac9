"""The recurrent ops on every backend, against their definitions in float64, with states that steps hand on."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from abreast.backends.worst_step import made_up_step
from abreast.core.step import NULL_STATE
from abreast.program.builder import Builder

from support.programs import LIMITS, outputs
from support.recurrent_ops import OPS, ROWS, conv, delta, selective, wkv

SLOTS = replace(LIMITS, states=8)


def load(start, make, given=None):
    """The backend, and a function from a sequence's tokens to what the definition gives."""
    b = Builder()
    b.select(make(b))
    rates = {it.name: np.linspace(-4, 1, len(it.rows)) for it in b.program(1).weights() if it.name == "rate"}
    backend, weights = start(b, given=rates | (given or {}), limits=SLOTS)

    def defined(tokens):
        known = {"tokens": np.array(tokens)} | {it: weights[it.name] for it in backend.program.weights()}
        for op in backend.program.ops:
            known[op.output] = op.evaluate(known)
        return known[backend.program.logits]

    return backend, defined


def run(backend, *spans):
    """A span is its tokens, the slot to start from, and the slots to write, by token. Returns each one's rows."""
    step = made_up_step([len(tokens) for tokens, _, _ in spans], SLOTS)
    step.tokens[:] = [token for tokens, _, _ in spans for token in tokens]
    step.state_in[:] = [slot for _, slot, _ in spans]
    step.state_out[:] = [slots.get(token, NULL_STATE) for tokens, _, slots in spans for token in tokens]
    return np.split(outputs(backend, step), step.starts[1:-1])


@pytest.mark.parametrize("make", OPS.values(), ids=OPS)
def test_states_are_kept_resumed_shared_and_updated_in_place(start, kind, slow, make):
    backend, defined = load(start, make)
    count = 9 if slow and make not in (conv, wkv) else 75  # past a chunk, a tile and a run of each backend
    tokens, other = list(range(count)), [88, 87, 86]
    run(backend, ([89], NULL_STATE, {}))  # padding writes to the null slot, and nothing may come of that
    whole, first = run(backend, (tokens, NULL_STATE, {0: 1, 1: 2, 5: 3, count - 1: 4}), ([88], NULL_STATE, {88: 5}))
    assert_allclose(whole, defined(tokens), atol=3e-5, rtol=1e-4)

    resumed, branch, second, in_place = run(
        backend, (tokens[2:], 2, {count - 1: 6}), (other, 2, {86: 7}), ([87], 5, {87: 5}), (tokens[1:3], 1, {2: 1})
    )
    assert_allclose(branch, defined([0, 1, *other])[2:], atol=3e-5, rtol=1e-4)
    decoded = run(
        backend, ([6], 3, {6: 3}), ([86], 5, {86: 5}), ([3], 1, {3: 1}), ([80], 4, {80: 4}), ([80], 6, {80: 2})
    )
    assert_allclose(np.concatenate([first, second, decoded[1]]), defined(other), atol=3e-5, rtol=1e-4)
    assert_allclose(decoded[3], defined([*tokens, 80])[-1:], atol=3e-5, rtol=1e-4)
    again = np.concatenate([resumed, in_place, decoded[2], decoded[0], decoded[4]])
    before = np.concatenate([whole[2:], whole[1:4], whole[6:7], decoded[3]])
    assert_allclose(again, before, atol=3e-5, rtol=1e-4) if kind == "torch" else assert_array_equal(again, before)


@pytest.mark.parametrize("make", [delta, selective, wkv])
def test_extreme_gates_and_keys(start, make):
    """Decays that round to 0 and to 1, keys of length 0, and exponents that float32 cannot hold."""
    b, rng = Builder(), np.random.default_rng(0)
    b.select(make(b))
    shapes = {it.name: it.shape for it in b.program(1).weights()}
    sizes = {"steps.weight": [0, 30, 300], "strengths.weight": [1, 200], "keys.weight": [0, 1, 200]}
    given = {
        name: rng.standard_normal(shapes[name]) * rng.choice(sizes[name], (ROWS, 1)) for name in sizes if name in shapes
    }
    backend, defined = load(start, make, given)
    with np.errstate(over="ignore"):
        expected = defined(range(16))
        (result,) = run(backend, (range(16), NULL_STATE, {15: 1}))
    assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("make", [delta, selective])
def test_an_idle_state_never_becomes_subnormal(start, kind, make):
    """Products with such numbers take some CPUs a hundred times as long."""
    if kind not in ("cpu", "portable"):
        pytest.skip("only the cpu backend's kernels take care of this")
    keys = np.zeros((ROWS, 42 if make is delta else 16))
    keys[0] = 1
    backend, _ = load(start, make, {"keys.weight": keys})
    slot, least = NULL_STATE, []
    for token in range(ROWS):
        run(backend, ([token], slot, {token: 1}))
        slot, state = 1, np.abs(backend._buffers[backend.program.recurrent[0]][1])
        least.append(state[state > 0].min())
    assert np.finfo(np.float32).tiny < min(least) < 1e-20
