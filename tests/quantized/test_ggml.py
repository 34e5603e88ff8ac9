"""GGML's types of block, against the gguf package."""

import importlib.util

import gguf
import numpy as np
import pytest

from abreast.checkpoint.quantized.ggml import TYPES, NotFinite
from abreast.core.errors import CheckpointError

from support.ggml import BLOCK_TYPES, random_rows, widened


def test_ids_and_sizes():
    for number, kind in TYPES.items():
        theirs = gguf.GGMLQuantizationType(number)
        assert (kind.name, kind.size, kind.bytes) == (theirs.name, *gguf.GGML_QUANT_SIZES[theirs])


@pytest.mark.parametrize("kind", BLOCK_TYPES.values(), ids=BLOCK_TYPES)
def test_blocks_are_taken_apart_without_loss_and_stay_small(kind):
    raw = random_rows(kind, 9, 768)
    assert np.array_equal(kind.floats(raw), widened(kind, raw))
    assert np.array_equal(kind.floats(raw[:1, : kind.bytes]), widened(kind, raw)[:1, : kind.size])
    assert kind.bits_held <= (4.6 if kind.widened else 1.05 * 8 * kind.bytes / kind.size)
    raw[4] = 255
    with pytest.raises(NotFinite):
        kind.block(raw)


def test_a_codebook_needs_its_package(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    BLOCK_TYPES["IQ4_XS"].require()
    with pytest.raises(CheckpointError, match=r"IQ2_S needs .* `pip install gguf`"):
        BLOCK_TYPES["IQ2_S"].require()
