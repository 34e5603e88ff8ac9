"""A damaged or unsupported file is refused by name, before much is allocated."""

import os
import struct
import tracemalloc

import numpy as np
import pytest

from abreast.checkpoint.gguf.header import read_header
from abreast.core.errors import CheckpointError
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model

from support.gguf_files import Type, quantize, random_model, write

EXTREMES = [0, 1, 3, 255, 2**16, 2**20, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


def load(path, **options):
    model = open_model(EngineConfig(str(path), **options))
    for weight in model.program.weights():
        list(model.source.blocks(weight))
    return model


def refusal(path, **options):
    with pytest.raises(CheckpointError) as caught:
        load(path, **options)
    return str(caught.value)


def damage(data, header_end, rng):
    data, place = bytearray(data), int(rng.integers(header_end))
    match rng.integers(5):
        case 0:
            return data[: place if rng.integers(2) else rng.integers(len(data))]
        case 1:
            data[place] ^= 1 << int(rng.integers(8))
        case 2:
            data[place : place + 8] = struct.pack("<Q", EXTREMES[rng.integers(len(EXTREMES))])
        case 3:
            data[place : place + 4] = rng.bytes(4)
        case 4:
            data[place : place + int(rng.integers(9))] = rng.bytes(int(rng.integers(9)))
    return data


def survives(path, about):
    """It loads, or is refused with a message that names it."""
    try:
        load(path)
    except CheckpointError as error:
        assert path.name in str(error) or "hf_overrides" in str(error), about
        return False
    except Exception as error:
        raise AssertionError(about) from error
    return True


def test_random_damage_to_a_header_is_named_and_takes_little_memory(parts, tmp_path):
    path = write(tmp_path / "damaged.gguf", parts[0], quantize(parts[1], Type.Q8_0)[0])
    data, end, loaded = path.read_bytes(), min(it.offset for it in read_header(path).tensors.values()), []
    load(path)
    tracemalloc.start()
    try:
        for seed in range(int(os.environ.get("GGUF_SEEDS", 120))):
            path.write_bytes(damage(data, end, np.random.default_rng(seed)))
            loaded.append(survives(path, f"seed {seed}"))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert 0 < sum(loaded) < len(loaded) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "deepseek_v3", "qwen3_5_moe", "nemotron_h-moe", "phi3", "gpt_oss"])
def test_any_value_of_a_setting_loads_or_is_refused(name, tmp_path):
    metadata, tensors = random_model(name, tmp_path)
    rng, path = np.random.default_rng(0), tmp_path / "odd.gguf"
    odd = [None, 0, 1, 2, 7, -1, 4096, 2**20, 2**31 - 1, 0.5, float("nan"), 1e30, True, "text", [1, 2], ["a"], [0.5]]
    for key in [key for key in metadata if key != "general.architecture"]:
        for index in rng.choice(len(odd), int(os.environ.get("GGUF_VALUES", 2)), replace=False):
            survives(write(path, metadata | {key: odd[index]}, tensors), f"{key} = {odd[index]}")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda data: data[:-40], "cut short: its header describes"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"<!DOCTYPE html>" + data, "no GGUF file: it begins with b'<!DOCTYPE"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"tjgg" + data[4:], "from before GGUF"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "version 1"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], f"claims {2**60} tensors"),
        (lambda data: data.replace(b"blk.1.attn_q.weight", b"blk.0.attn_q.weight"), "attn_q.weight', occurs twice"),
        (lambda data: data[:-4] + struct.pack("<f", np.nan), "holds NaN or infinity"),
    ],
)
def test_a_damaged_file(file, change, named):
    file.write_bytes(change(file.read_bytes()))
    assert named in refusal(file)


@pytest.mark.parametrize(
    ("kind", "offset", "named"),
    [
        (35, None, "type TQ2_0, which is not"),
        (99, None, "unknown type 99"),
        (12, None, "Q4_K cannot"),
        (0, 32, "overlaps"),
    ],
)
def test_a_tensor_record(file, kind, offset, named):
    data = bytearray(file.read_bytes())
    place = data.index(name := b"blk.1.ffn_up.weight") + len(name) + 4 + 16
    struct.pack_into("<I", data, place, kind)
    if offset:
        struct.pack_into("<Q", data, place + 4, offset)
    file.write_bytes(data)
    assert named in refusal(file)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7', which is not supported"),
        ({"general.architecture": "clip"}, "vision or audio tower"),
        ({"llama.vision.block_count": 2}, "Ollama's own converter"),
        ({"general.type": "adapter"}, "LoRA adapter in GGUF"),
        ({"llama.attention.max_alibi_bias": 8.0}, "sets llama.attention.max_alibi_bias to 8.0"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.attention.head_count_kv": [2, 1]}, "differs between layers"),
        ({"llama.rope.scaling.type": "novel"}, "llama.rope.scaling.type to 'novel'"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor"),
        ({"llama.embedding_length": None}, "lacks the key llama.embedding_length"),
        ({"llama.feed_forward_length": 128}, "blk.0.ffn_gate.weight with shape [160, 96] in place of [128, 96]"),
        ({"llama.block_count": 3}, "lacks blk.2.attn_norm.weight"),
        ({"llama.block_count": 1}, "the extra tensor blk.1."),
        ({"tokenizer.ggml.pre": "novel"}, "unknown pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.pre": None}, "does not name its pre-tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer of the kind 't5'"),
        ({"tokenizer.ggml.merges": ["no such"]}, "vocabulary in"),
    ],
)
def test_what_cannot_run_is_named(parts, tmp_path, keys, named):
    assert named in refusal(write(tmp_path / "model.gguf", parts[0] | keys, parts[1]))


def test_the_ways_out_that_the_messages_give(parts, tmp_path, file):
    keys = {"llama.novel": 3, "tokenizer.ggml.pre": "novel"}
    path = write(tmp_path / "model.gguf", parts[0] | keys, parts[1])
    assert load(path, hf_overrides={"llama.novel": None}, tokenizer=str(file)).tokenizer.encode("a") == [256, 97]


def test_a_file_that_changes_while_it_is_read(file):
    model = open_model(EngineConfig(str(file)))
    file.write_bytes(file.read_bytes()[:-64])
    with pytest.raises(CheckpointError, match="has changed"):
        list(model.source.blocks(next(iter(model.program.weights()))))
