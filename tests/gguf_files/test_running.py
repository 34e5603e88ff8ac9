"""Quantized files against their weights as the gguf package widens them, and each way of running one."""

import ctypes
import functools
import itertools
import json
import re

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from abreast import LLM, SamplingParams
from abreast.backends.base import Shard
from abreast.backends.cpu.compiler import load
from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cpu.self_test import tested_executor as run_self_test
from abreast.backends.cpu.weights.fixed_point import forms
from abreast.backends.cuda.executor import GpuExecutor
from abreast.backends.cuda.self_test import SelfTest
from abreast.backends.torch.table import KERNELS, SAMPLING
from abreast.backends.torch.weights import TorchWeights
from abreast.core.errors import BackendError
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model
from abreast.weights.source import to_float32

from support.adapters import peft_logprobs, write_adapter
from support.checkpoints import IDS, logprobs, own_logprobs, shards, write_checkpoint
from support.engines import bits
from support.ggml import BLOCK_TYPES, random_rows, widened
from support.gguf_files import Type, quantize, random_model, write
from support.gpus import on_gpu
from support.processes import in_process, python

MIXED = Type.Q8_0, Type.Q4_0, Type.Q5_1, Type.F16, Type.Q4_1, Type.BF16, Type.Q5_0
slow = pytest.mark.slow


def pair(name, tmp_path, *kinds):
    metadata, tensors = random_model(name, tmp_path)
    stored, wide = quantize(tensors, *kinds)
    return write(tmp_path / "stored.gguf", metadata, stored), write(tmp_path / "widened.gguf", metadata, wide)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("llama", MIXED),
        ("llama-fused", [Type.Q4_0]),
        ("gpt2", [Type.Q8_0]),
        ("gpt_oss", [Type.MXFP4]),
        ("kimi_k2", [Type.Q8_0]),
        ("qwen3_5_moe", [Type.Q8_0]),
        ("qwen3_next", [Type.Q4_0]),
        ("gemma4", [Type.Q8_0]),
    ],
)
def test_a_quantized_file_is_its_widened_model(name, kinds, tmp_path):
    stored, wide = pair(name, tmp_path, *kinds)
    assert np.abs(logprobs(stored, backend="torch") - logprobs(wide, backend="torch")).max() < 3e-4


@slow
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "kimi_k2"])
def test_on_the_cpu_backend_with_the_same_bits_on_three_ranks(name, tmp_path, monkeypatch):
    """Inputs become bytes, as in llama.cpp. What that costs depends on the model, so torch measures it."""
    stored, wide = pair(name, tmp_path, Type.Q8_0, Type.Q4_0)
    found, expected = logprobs(stored), logprobs(wide, backend="torch")
    assert np.median(np.abs(logprobs(stored, dtype="float32") - expected)) < 2e-3
    assert np.array_equal(logprobs(stored, tensor_parallel_size=3), found)

    def with_bytes(x, weight, bias, multiply=TorchWeights.multiply):
        if not isinstance(weight, torch.Tensor):
            x = torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), Type.Q8_0), Type.Q8_0))
        return multiply(x, weight, bias)

    monkeypatch.setattr(TorchWeights, "multiply", staticmethod(with_bytes))
    cost = np.median(np.abs(logprobs(stored, backend="torch", tuned_kernels=False) - expected))
    assert np.median(np.abs(found - expected)) < 1.25 * cost


def with_random_blocks(tmp_path):
    """A Llama whose rows hold whole blocks of 256, with one of each type that the gguf package cannot make."""
    (metadata, tensors), stored, expected = random_model("llama", tmp_path), {}, {}
    metadata |= {"llama.embedding_length": 256, "llama.feed_forward_length": 256, "llama.attention.head_count": 16}
    kinds = itertools.cycle(kind for name, kind in BLOCK_TYPES.items() if name.endswith("_K") or name.startswith("IQ"))
    for name, tensor in tensors.items():
        shape = [256 if size in (96, 160) else size for size in tensor.shape]
        stored[name] = expected[name] = np.resize(tensor / 8, shape)
        if len(shape) == 2:
            raw = random_rows(kind := next(kinds), *shape)
            stored[name], expected[name] = (raw, Type[kind.name]), widened(kind, raw)
    return write(tmp_path / "stored.gguf", metadata, stored), write(tmp_path / "widened.gguf", metadata, expected)


def test_k_types_and_those_with_a_codebook(tmp_path, caplog):
    found, expected = (logprobs(path, backend="torch") for path in with_random_blocks(tmp_path))
    assert np.abs(found - expected).max() < 3e-4 and np.ptp(expected) > 5
    assert re.search(r"type IQ1_M and .*IQ3_XXS take .* in the file, and are widened to .* in memory", caplog.text)


def self_tested(path, monkeypatch, **options):
    """The model's kernels that read a matrix, each of which the self-test has found when it did nothing."""
    model, target = open_model(EngineConfig(str(path), **options)), Target.host()
    start = functools.partial(run_self_test, Shard(model.program, model.source, 260), forms(target), 1, target)
    names = {name for name in start().kernels if re.search(r"\.(embed|linear)\.", name)}
    nothing = ctypes.CFUNCTYPE(None)(lambda: None)
    for name in names:
        with monkeypatch.context() as patch, pytest.raises(BackendError, match="disagrees"):
            patch.setitem(load._loaded[target], name, ctypes.cast(nothing, ctypes.c_void_p).value)
            start()
    return {name.rpartition(".")[2].removesuffix("+bytes") for name in names}


@slow
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_the_self_test_runs_the_kernels_of_the_files_own_types(tmp_path, monkeypatch, quantization):
    metadata, tensors = random_model("llama", tmp_path)
    metadata |= {"llama.embedding_length": 576, "llama.feed_forward_length": 576}
    wide = {
        name: np.resize(it, [576 if size in (96, 160) else size for size in it.shape]) for name, it in tensors.items()
    }
    metadata["llama.attention.head_count"] = 36
    file = write(tmp_path / "wide.gguf", metadata, quantize(wide, Type.Q8_0)[0])
    assert self_tested(file, monkeypatch, quantization=quantization) == {"q8_0"}


@slow
def test_the_self_test_runs_the_kernels_of_the_k_types(tmp_path, monkeypatch):
    assert self_tested(with_random_blocks(tmp_path)[0], monkeypatch) >= {"q2_k", "q3_k", "q4_k", "q5_k", "q6_k"}


@slow
def test_with_triton(tmp_path, gpu, monkeypatch):
    if gpu == "cpu":  # the interpreter is too slow for the self-test
        monkeypatch.setattr(SelfTest, "choose", lambda *_: {SAMPLING, *(kernel.name for kernel in KERNELS)})
        monkeypatch.setattr(GpuExecutor, "_run_worst_step", lambda *_: None)
    stored, expected = pair("qwen3_5_moe", tmp_path, Type.Q8_0, Type.Q4_0)
    with on_gpu(stored, gpu, max_model_len=16, max_num_seqs=1) as llm:
        assert np.abs(own_logprobs(llm, IDS[:8]) - logprobs(expected, backend="torch")[:7]).max() < 1e-3


@slow
def test_an_adapter_of_the_original_applies(tmp_path):
    base = write_checkpoint(tmp_path / "base", attention_bias=True, mlp_bias=True)
    adapter = write_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "k_proj", "down_proj"])
    metadata, tensors = random_model("llama", tmp_path)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, tensor in (it for path in shards(base) for it in load_file(path).items()):
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.reshape(-1, 2, 8, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor.float().numpy()
    file = write(tmp_path / "base.gguf", metadata, tensors)
    found = logprobs(file, backend="torch", lora_path=adapter.path)
    assert np.abs(found - peft_logprobs(base, adapter, IDS)).max() < 3e-4


def test_rows_of_a_quantized_table_are_looked_up(tmp_path):
    ids = np.array([5, 300, 6, 5, 0])
    found = []
    for model in (open_model(EngineConfig(str(path))) for path in pair("llama", tmp_path, Type.Q5_0)):
        found.append(to_float32(model.source.read_rows(model.program.body[0].table, ids)))
    assert np.array_equal(*found) and len(np.unique(found[0], axis=0)) == 4


@slow
def test_streamed_and_from_the_cache_of_packed_weights(tmp_path, empty_disk_cache, keep):
    (metadata, tensors), params = random_model("llama", tmp_path), SamplingParams(temperature=0, logprobs=2)
    wide = {name: np.resize(it, [1024 if size == 160 else size for size in it.shape]) for name, it in tensors.items()}
    metadata["llama.feed_forward_length"] = 1024
    stored = write(tmp_path / "wide.gguf", metadata, quantize(wide, Type.Q8_0, Type.Q4_0)[0])

    def result():
        with LLM(stored, device="cpu") as llm:
            return bits(llm.generate([IDS[:50]], params)[0]), len(llm._engine.executor._weights.absent)

    whole, none = result()
    keep(0)
    (first, absent), (again, _) = result(), result()
    assert whole == first == again and none == 0 < absent and list(empty_disk_cache.glob("weights/*"))


def test_the_commands(file, tmp_path, capsys):
    assert in_process(capsys, "generate", file, "--prompt", "a", "--max-tokens", 2).returncode == 0
    done = in_process(capsys, "doctor", file)
    assert done.returncode == 0 and "Its files hold every tensor" in " ".join(done.stdout.split())
    (data := tmp_path / "sums.jsonl").write_text(json.dumps({"question": "1+1", "answer": "2"}))
    done = in_process(capsys, "eval", "--models", file, "--datasets", data, "--work-dir", tmp_path / "work")
    assert done.returncode == 0 and "tiny-Q4_K_M" in done.stdout, done.stderr


@slow
def test_a_chat_needs_no_torch_transformers_or_hub(file):
    script = """
        import sys, abreast
        with abreast.LLM(sys.argv[1], device="cpu") as llm:
            llm.chat([{"role": "user", "content": "a"}], abreast.SamplingParams(max_tokens=2))
        assert not {"torch", "transformers", "huggingface_hub", "gguf"} & sys.modules.keys()
    """
    python(script, file)
