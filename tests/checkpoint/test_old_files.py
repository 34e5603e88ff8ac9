"""Folders from before safetensors and tokenizer.json, and layouts that are only recognised."""

import importlib.util
import io
import json
import sys
import types

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file

from abreast import LLM, AbreastError, SamplingParams
from abreast.checkpoint import old_files

from support.checkpoints import shards

PARAMS = SamplingParams(seed=1, logprobs=1)


def to_bin(folder, sharded=False, **options):
    parts = [load_file(path) for path in shards(folder)]
    for path in folder.glob("model*"):
        path.unlink()
    if not sharded:
        merged = {name: tensor for part in parts for name, tensor in part.items()}
        merged["lm_head.weight"] = merged["lm_head.weight"].T.contiguous().T
        torch.save(merged, folder / "pytorch_model.bin", **options)
        return
    for index, part in enumerate(parts):
        torch.save(part, folder / f"pytorch_model-{index}.bin")
    places = {name: f"pytorch_model-{index}.bin" for index, part in enumerate(parts) for name in part}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("how", [{"sharded": True}, {"_use_new_zipfile_serialization": False}])
def test_bin_files_are_converted_once(llm, folder, capsys, how):
    to_bin(folder, **how)
    for _ in range(2):
        with LLM(folder, device="cpu") as old:
            assert old.generate("abc", PARAMS)[0].outputs == llm.generate("abc", PARAMS)[0].outputs
    assert capsys.readouterr().err.count("converting") == 1


class Program:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bin_file_that_holds_code_or_is_cut_short_is_refused(folder):
    to_bin(folder)
    path = folder / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(AbreastError, match=r"pytorch_model.bin is damaged.*Download"):
        LLM(folder)
    torch.save({"a": Program(folder / "ran")}, path)
    with pytest.raises(AbreastError, match="never run"):
        LLM(folder)
    assert not (folder / "ran").exists()


def to_sentencepiece(folder):
    model, text = io.BytesIO(), ["the ferry left the harbour late", "nobody minded the wind much"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=model,
        vocab_size=300,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_a_sentencepiece_tokenizer(folder):
    original, text = to_sentencepiece(folder), "the wind left 你好"
    with LLM(folder, device="cpu") as llm:
        ids = llm.generate(text)[0].prompt_token_ids
    assert ids == [1, *original.encode(text)] == transformers.AutoTokenizer.from_pretrained(folder).encode(text)


def test_without_the_libraries_it_says_what_to_install(folder, monkeypatch):
    to_bin(folder)
    to_sentencepiece(folder)
    monkeypatch.setattr(old_files.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(AbreastError, match=r"pip install transformers sentencepiece protobuf`.*pip install torch`"):
        LLM(folder, device="cpu")


@pytest.mark.parametrize("has_google", [False, True])
def test_another_of_googles_packages_is_not_taken_for_protobuf(monkeypatch, has_google):
    old_files.require("a folder", "tokenizer.model", "protobuf")
    google = types.ModuleType("google")
    google.__path__, google.__spec__ = [], importlib.util.find_spec("google")
    monkeypatch.setitem(sys.modules, "google", google if has_google else None)
    monkeypatch.delitem(sys.modules, "google.protobuf", raising=False)
    with pytest.raises(AbreastError, match="pip install protobuf`"):
        old_files.require("a folder", "tokenizer.model", "protobuf")


@pytest.mark.parametrize(
    ("files", "given", "named"),
    [
        (["params.json", "consolidated.00.pth", "tokenizer.model"], "", "Meta's original layout.*-hf"),
        (["model.Q4_0.gguf"], "", "GGUF"),
        (["model.Q4_0.gguf"], "model.Q4_0.gguf", "GGUF"),
    ],
)
def test_other_layouts_are_recognised(tmp_path, files, given, named):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(AbreastError, match=named):
        LLM(tmp_path / given)
