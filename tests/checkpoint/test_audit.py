"""Damaged checkpoints are refused before anything is allocated, with every fault named by file."""

import json
import shutil

import numpy as np
import pytest
import torch

from abreast import LLM, AbreastError
from abreast.backends.cpu.executor import CpuExecutor

from support.checkpoints import edit_json, edit_tensors, own_logprobs, random_ids, shards, write_checkpoint

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 1234\n"
UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def refusal(folder, monkeypatch):
    def load():
        monkeypatch.setattr(CpuExecutor, "load", lambda *_: pytest.fail("it allocated"))
        with pytest.raises(AbreastError) as caught:
            LLM(folder, device="cpu")
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return load


def scores(folder):
    with LLM(folder, device="cpu") as llm:
        return own_logprobs(llm, random_ids(9))


def test_pointer_files_are_named_together(folder, refusal):
    for path in (*shards(folder), folder / "tokenizer.json"):
        path.write_text(POINTER)
    message = refusal()
    assert all(f"{path} is a Git LFS pointer" in message for path in (*shards(folder), folder / "tokenizer.json"))
    assert "git lfs pull" in message


def test_a_cut_shard_gives_both_sizes_and_a_missing_one_its_name(folder, refusal):
    first, second = shards(folder)
    size = second.stat().st_size
    second.write_bytes(second.read_bytes()[:-100])
    first.unlink()
    message = refusal()
    assert f"{first} is missing" in message and f"{second} is cut short" in message
    assert str(size) in message and str(size - 100) in message


def header(entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>Sign in</html>",
        b"\xff" * 64,
        header([1]),
        header({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}),
        header({"a": {"dtype": "F32", "shape": [-2], "data_offsets": [8, 0]}}),
        header({"a": {"dtype": "F32", "shape": [2]}}),
        header({name: {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} for name in "ab"}),
    ],
)
def test_a_bad_header_names_its_file(folder, refusal, data):
    shards(folder)[1].write_bytes(data)
    assert f"{shards(folder)[1]} ({len(data)} bytes) has no valid safetensors header" in refusal()


def test_faults_of_tensors_are_reported_together(folder, refusal):
    def damage(tensors):
        if UP in tensors:
            del tensors[UP]
            tensors["score.weight"] = torch.zeros(2)
        if "model.norm.weight" in tensors:
            tensors["model.norm.weight"] = torch.zeros(95)
        if "lm_head.weight" in tensors:
            tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)

    edit_tensors(folder, damage)
    message = refusal()
    for fault in (
        f"lack {UP}",
        "extra tensor score.weight",
        "[95] where config.json implies [96]",
        "lm_head.weight as i8",
    ):
        assert fault in message


@pytest.mark.parametrize(("layers", "named"), [(1, "extra tensor model.layers.1"), (3, "lack model.layers.2")])
def test_the_config_is_checked_against_the_tensors(folder, refusal, layers, named):
    edit_json(folder / "config.json", num_hidden_layers=layers)
    assert named in refusal()


def test_two_sets_of_weights_need_an_index(folder, refusal, tiny):
    shutil.copy(shards(folder)[0], folder / "old.safetensors")
    assert np.array_equal(scores(folder), scores(tiny))
    (folder / INDEX).unlink()
    assert "is in both" in refusal()


@pytest.mark.parametrize("files", [{"a": "../elsewhere.safetensors"}, {}, {"a": 1}])
def test_an_index_may_only_list_files_beside_it(folder, refusal, files):
    edit_json(folder / INDEX, weight_map=files)
    assert INDEX in refusal()


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", INDEX]
)
def test_small_files_as_editors_save_them(folder, refusal, tiny, name):
    text = (folder / name).read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert np.array_equal(scores(folder), scores(tiny))
    (folder / name).write_text(text[:20])
    assert name in refusal()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("value", [float("nan"), -float("inf"), float("inf")])
def test_a_weight_that_is_not_finite_is_named(folder, dtype, value):
    def damage(tensors):
        if UP in tensors:
            tensors[UP] = tensors[UP].to(dtype)
            tensors[UP][-1, -1] = value

    edit_tensors(folder, damage)
    with pytest.raises(AbreastError, match=f"{UP} in .* holds NaN"):
        LLM(folder)


def test_a_tied_head_is_held_once_however_it_is_stored(tmp_path):
    write_checkpoint(tmp_path, shards=1, tie_word_embeddings=True)

    def state():
        with LLM(tmp_path, device="cpu") as llm:
            return llm._engine.plan.weights, own_logprobs(llm, random_ids(9)).tolist()

    tied = state()
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert state() == tied
    edit_tensors(tmp_path, lambda t: t.pop("model.embed_tokens.weight"))
    assert state() == tied
    edit_tensors(tmp_path, lambda t: t.update({"model.embed_tokens.weight": -t["lm_head.weight"]}))
    assert state()[0] > tied[0]
