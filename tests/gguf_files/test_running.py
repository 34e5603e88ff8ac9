"""Quantized files against their weights as the gguf package widens them, and each way of running one."""

import json

import numpy as np
import pytest

from abreast import LLM, SamplingParams
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model
from abreast.weights.source import to_float32

from support.checkpoints import IDS, logprobs
from support.engines import bits
from support.gguf_files import Type, quantize, random_model, write
from support.processes import in_process, python

MIXED = Type.Q8_0, Type.Q4_0, Type.Q5_1, Type.F16, Type.Q4_1, Type.BF16, Type.Q5_0
slow = pytest.mark.slow


def pair(name, tmp_path, *kinds):
    metadata, tensors = random_model(name, tmp_path)
    stored, widened = quantize(tensors, *kinds)
    return write(tmp_path / "stored.gguf", metadata, stored), write(tmp_path / "widened.gguf", metadata, widened)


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
    stored, widened = pair(name, tmp_path, *kinds)
    assert np.abs(logprobs(stored, backend="torch") - logprobs(widened, backend="torch")).max() < 3e-4


@slow
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "kimi_k2"])
def test_on_the_cpu_backend_with_the_same_bits_on_three_ranks(name, tmp_path):
    stored, widened = pair(name, tmp_path, Type.Q8_0, Type.Q4_0)
    found, expected = logprobs(stored), logprobs(widened, backend="torch")
    assert np.median(np.abs(found - expected)) < 0.02
    assert np.array_equal(logprobs(stored, tensor_parallel_size=3), found)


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
    assert done.returncode == 0 and "Its files hold every tensor" in done.stdout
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
