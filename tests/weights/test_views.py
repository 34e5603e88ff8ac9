"""Views of stored tensors, against NumPy's own indexing."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from abreast.checkpoint.audit import audit
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model
from abreast.weights.source import dequantize, whole_rows
from abreast.weights.view import TensorNames, Weight

STORED = np.random.default_rng(0).standard_normal((3, 240, 4200)).astype(np.float16)
VIEWS = {
    "whole": (lambda w: w, lambda m: m),
    "rows and inputs": (lambda w: w.part(7, 200).of_inputs(5, 4111), lambda m: m[7:200, 5:4111]),
    "fused by head": (
        lambda w: w.regrouped(tuple(range(20, 40)), 60).part(3, 75),
        lambda m: m.reshape(4, 3, 20, -1)[:, 1].reshape(80, -1)[3:75],
    ),
    "uneven parts by head": (
        lambda w: w.split([4, 6, 20])[1],
        lambda m: m.reshape(8, 30, -1)[:, 4:10].reshape(48, -1),
    ),
    "a part, split by head and then paired": (
        lambda w: w.part(30, 210).split([8, 12])[1].paired(6, 2, 4).part(5, 100),
        lambda m: m[30:210].reshape(9, 20, -1)[:, 8:].reshape(18, 6, -1)[:, [0, 1, 2, 4, 3, 5]].reshape(108, -1)[5:100],
    ),
    "swapped": (lambda w: w.part(64, 171).T.part(9, 4000), lambda m: m[64:171].T[9:4000]),
    "interleaved": (lambda w: w.regrouped((1,), 2), lambda m: m[1::2]),
    "pairs of RoPE": (
        lambda w: w.regrouped((0, 2, 4, 1, 3, 5), 6).part(1, 239),
        lambda m: m.reshape(40, 3, 2, -1).swapaxes(1, 2).reshape(240, -1)[1:239],
    ),
}


def read(folder, weight, tensor):
    save_file({"w": np.ascontiguousarray(tensor)}, folder / "model.safetensors")
    source = audit(folder, [weight], TensorNames(), None)
    return np.concatenate([rows for _, rows in whole_rows(source, weight)])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("expert", [None, 2])
@pytest.mark.parametrize(("view", "expected"), VIEWS.values(), ids=VIEWS)
def test_a_view_of_floats(tmp_path, view, expected, expert, transposed):
    tensor = (STORED.swapaxes(1, 2) if transposed else STORED)[2 if expert is None else slice(None)]
    weight = view(Weight.whole("w", *tensor.shape, transposed=transposed, expert=expert))
    assert np.array_equal(read(tmp_path, weight, tensor), expected(STORED[2]))


def test_a_constant_is_added_in_float32(tmp_path):
    vector = STORED[0, 0] / 4096
    assert np.array_equal(read(tmp_path, Weight.whole("w", 4200).added(1), vector)[:, 0], vector.astype("f4") + 1)


def test_tensors_of_other_shapes(tmp_path):
    conv = STORED[0, :, None, :4]
    assert np.array_equal(read(tmp_path, Weight.vector("w", 240, 1, 4).regrouped((2,), 4), conv), conv[:, :, 2])
    assert np.array_equal(read(tmp_path, Weight.whole("w", 240, 1, 4, read_as=(240, 4)), conv), conv[:, 0])
    biases = STORED[:, 0]
    odd = Weight.whole("w", 3, 4200, expert=1).regrouped((1,), 2)
    assert not odd.is_matrix and np.array_equal(read(tmp_path, odd, biases)[:, 0], biases[1, 1::2])
    assert read(tmp_path, Weight.vector("w", 1).repeated(3), np.float16([2.5])).tolist() == [[2.5]] * 3


@pytest.mark.parametrize("name", ["awq", "gptq-v1-4bit-asym", "ct-w4a16-asym"])
def test_a_view_of_a_quantized_matrix(name):
    model = open_model(
        EngineConfig(str(Path(__file__).parents[1] / "fixtures/quantized" / name), skip_tokenizer_init=True)
    )
    weight = next(it for it in model.program.weights() if "down_proj" in it.name)
    size = model.source.grouping(weight).size
    assert weight.columns > size
    (whole,) = model.source.blocks(weight)
    (part,) = model.source.blocks(weight.regrouped((3, 1), 4).of_inputs(size, weight.columns))
    rows = np.arange(len(weight.rows)).reshape(-1, 4)[:, [3, 1]].ravel()
    assert np.array_equal(part.values, whole.values[rows, size:])
    assert np.array_equal(part.scales, whole.scales[rows, 1:]) and np.array_equal(part.zeros, whole.zeros[rows, 1:])
    expected = dequantize(whole, model.source.grouping(weight), model.source.dtype(weight))[3:50, 5:-2]
    cut = weight.part(3, 50).of_inputs(5, weight.columns - 2)
    for view, values in ((cut.T, expected.T), (cut.in_float32(), expected)):
        assert model.source.dtype(view) == "f32"
        assert np.array_equal(np.concatenate([rows for _, rows in whole_rows(model.source, view)]), values)
