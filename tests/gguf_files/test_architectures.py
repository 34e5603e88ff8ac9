"""Each file that llama.cpp's converter wrote gives the program and the weights of the checkpoint that it came from."""

import dataclasses
import json

import numpy as np
import pytest

from abreast.checkpoint.gguf.architectures import ARCHITECTURES
from abreast.checkpoint.gguf.header import read_header
from abreast.models import FAMILIES
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model
from abreast.weights.source import to_float32
from abreast.weights.view import Weight

from support.numbered import FIXTURES, unpack

NAMES = sorted(path.stem for path in FIXTURES.glob("*.xz"))


def leaves(value, path="program"):
    if dataclasses.is_dataclass(value) and not isinstance(value, Weight):
        yield path, type(value)
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}.{field.name}")
    elif isinstance(value, tuple | list | np.ndarray):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def values(source, weight):
    whole = np.full((len(weight.rows), weight.columns), np.nan, np.float32)
    for row, column, block, *_ in source.blocks(weight):
        whole[row : row + len(block), column : column + block.shape[1]] = to_float32(block)
    return whole


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_file_is_the_same_model(name, tmp_path):
    folder, file = (open_model(EngineConfig(str(it), skip_tokenizer_init=True)) for it in unpack(name, tmp_path))
    expected, found = (dict(leaves((it.program.ops, it.program.context))) for it in (folder, file))
    assert list(found) == list(expected)
    for path, value in expected.items():
        assert found[path] == (pytest.approx(value, 1e-6) if isinstance(value, float) else value), path
    weights = (*folder.program.weights(), *folder.program.on_demand)
    for weight in weights:
        whole = weight.stored if weight.is_matrix else weight
        # A rank takes a part, and ranks are balanced by whole matrices.
        for view in {weight, weight.part(len(weight.rows) // 3, len(weight.rows)), whole}:
            error = np.abs(values(file.source, view) - values(folder.source, view))
            assert error.max() <= (1e-6 if weight.name.endswith("A_log") else 0), weight.name
    assert len({*map(file.source.identity, weights)}) == len({*map(folder.source.identity, weights)})


def test_every_architecture_and_every_family_has_a_fixture(tmp_path):
    architectures, families = set(), set()
    for folder, file in (unpack(name, tmp_path) for name in NAMES):
        architectures.add(read_header(file).metadata["general.architecture"])
        families.add(json.loads((folder / "config.json").read_text()).get("model_type", "minicpm"))
    assert architectures == ARCHITECTURES.keys()
    assert {FAMILIES[name] for name in families} == set(FAMILIES.values()) - {FAMILIES["rwkv"]}  # it has no converter
