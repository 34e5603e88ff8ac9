"""Weights that do not fit are streamed, with the same bits and within the limit."""

import json
import re
import shutil
from types import SimpleNamespace

import psutil
import pytest

from abreast import LLM, AbreastError, SamplingParams
from abreast.backends.cpu.weights import file as weight_file
from abreast.core.sizes import GIB, MIB
from abreast.options.config import EngineConfig
from abreast.runner.ceilings import Site
from abreast.runner.plan import Needs
from abreast.runner.planner import plan_memory
from abreast.system import host

from support.checkpoints import edit_tensors, write_checkpoint
from support.engines import bits
from support.processes import python
from support.ranks import PARAMS, PROMPTS


def results(folder, **options):
    with LLM(folder, device="cpu", **options) as llm:
        return [bits(output) for output in llm.generate(PROMPTS, PARAMS)], len(llm._engine.executor._weights.absent)


@pytest.mark.parametrize(
    ("family", "quantization"),
    [("llama", None), ("qwen2", "int4"), ("gpt2", None), ("mixtral", None), ("mixtral", "int8")],
)
def test_the_bits_do_not_change(tmp_path, keep, monkeypatch, family, quantization):
    folder = write_checkpoint(tmp_path, family, **{} if family == "gpt2" else {"intermediate_size": 1000})
    whole, none = results(folder, quantization=quantization)
    keep(0.5)
    half, some = results(folder, quantization=quantization)
    keep(0)
    monkeypatch.setenv("ABREAST_DIRECT_IO", "1")
    nothing, most = results(folder, quantization=quantization)
    assert whole == half == nothing and none == 0 < some < most


def test_without_a_cache_it_streams_from_the_checkpoint(tiny, keep, monkeypatch, empty_disk_cache, capsys):
    expected, _ = results(tiny)
    shutil.rmtree(empty_disk_cache / "weights")
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=0))
    keep(0)
    made, streamed = results(tiny)
    assert made == expected and streamed and "each step packs what it streams" in capsys.readouterr().err


def test_a_damaged_piece_is_found_before_it_is_used(tiny, keep, monkeypatch, empty_disk_cache, capsys):
    monkeypatch.setattr("abreast.backends.cpu.weights.packed._SAMPLE_BYTES", 1)
    expected, _ = results(tiny)
    (path,) = empty_disk_cache.glob("weights/*/weights.bin")
    sound = path.read_bytes()
    path.write_bytes(sound[:-4096][::-1] + sound[-4096:])
    keep(0)
    assert results(tiny)[0] == expected and "damaged" in capsys.readouterr().err and path.read_bytes() == sound


def test_a_piece_that_is_damaged_after_its_first_use_is_found_too(tiny, keep, empty_disk_cache, capsys):
    keep(0)
    with LLM(tiny, device="cpu", enable_prefix_caching=False) as llm:
        expected = [bits(output) for output in llm.generate(PROMPTS, PARAMS)]
        (path,) = empty_disk_cache.glob("weights/*/weights.bin")
        path.write_bytes(path.read_bytes()[::-1])
        assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == expected
        assert "damaged" in capsys.readouterr().err


def test_a_checkpoint_that_changes_while_it_is_streamed_from_is_an_error(folder, keep, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=0))
    keep(0)
    with LLM(folder, device="cpu") as llm:
        assert llm.generate("a")[0].finished
        edit_tensors(folder, lambda tensors: [tensor.neg_() for tensor in tensors.values()])
        with pytest.raises(AbreastError, match="has changed since the model was opened"):
            llm.generate("a")


def test_a_batch_shares_each_read_and_only_busy_experts_are_read(tmp_path, keep, monkeypatch):
    keep(0)
    read, sizes = weight_file.WeightFile._read, []
    monkeypatch.setattr(
        weight_file.WeightFile, "_read", lambda *given: (sizes.append(2 * given[1].half), read(*given))[1]
    )
    with LLM(write_checkpoint(tmp_path, "mixtral", num_local_experts=16), device="cpu") as llm:

        def bytes_read(streams):
            sizes.clear()
            llm.generate([[5]] * streams, SamplingParams(max_tokens=1))
            return sum(sizes)

        bytes_read(1)
        assert 0 < bytes_read(1) == bytes_read(8) < llm._engine.executor.footprint.weights / 4


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """410 MB."""
    shape = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 8}
    folder = write_checkpoint(tmp_path_factory.mktemp("large"), **shape)
    yield folder
    shutil.rmtree(folder)


PEAKS = """
    import json, re, sys, psutil
    from abreast import LLM, SamplingParams

    llm = LLM(sys.argv[1], device="cpu", **json.loads(sys.argv[2]))
    outputs = llm.generate([list(range(100)), [5]], SamplingParams(max_tokens=3, logprobs=0, seed=1))
    family = [psutil.Process(), *psutil.Process().children()]
    peaks = [int(re.search(r"VmHWM:\\s+(\\d+)", open(f"/proc/{it.pid}/status").read())[1]) << 10 for it in family]
    print(json.dumps([max(peaks), [each.outputs[0].cumulative_logprob for each in outputs]]))
"""


@pytest.mark.slow
def test_it_happens_by_itself_under_max_memory_also_on_ranks_and_while_quantizing(large, tmp_path):
    def run(**options):
        done = python(PEAKS, large, json.dumps(options))
        return *json.loads(done.stdout), done.stderr

    peak, expected, _ = run()
    assert peak > 400 * MIB
    for options in ({"max_memory": 300 * MIB}, {"max_memory": 280 * MIB, "tensor_parallel_size": 2}):
        peak, made, said = run(**options)
        assert made == expected and peak < options["max_memory"]
        assert (
            re.search(r"stay on disk.* at most [\d.]+ tokens/s", said) and "To hold them all, set max_memory=" in said
        )
    peak, _, said = run(max_memory=370 * MIB, quantization="int4", max_model_len=256)
    assert peak < 370 * MIB and "on disk" not in said


@pytest.mark.slow
def test_a_containers_limit_streams_too(large, monkeypatch, capsys):
    monkeypatch.setattr(host, "memory", lambda: host.Memory(GIB, 300 * MIB, "the container's memory"))
    before = psutil.Process().memory_info().rss
    with LLM(large, device="cpu") as llm:
        assert llm.generate("a", SamplingParams(max_tokens=2))[0].finished
        assert psutil.Process().memory_info().rss - before < 300 * MIB and "stay on disk" in capsys.readouterr().err


def plan_on_a_gpu(gpu, ram, **options):
    site = Site("m", host.Memory(ram, ram, "RAM"), host.Memory(gpu, gpu, "the GPU"), 0, 14 * GIB, GIB, (8 * MIB,))
    needs = Needs(
        "a GPU",
        SimpleNamespace(vocabulary=32000, context=4096, windows=(None,), is_encoder=False, pools=False),
        [site],
        lambda limits: [GIB],
    )
    return plan_memory(EngineConfig("m", **options), needs)


def test_a_gpu_keeps_its_overflow_in_host_memory():
    assert plan_on_a_gpu(24 * GIB, 64 * GIB).limits.resident == 1
    assert plan_on_a_gpu(24 * GIB, 64 * GIB, cpu_offload_gb=4).weights[0] == pytest.approx(10 * GIB)
    small = plan_on_a_gpu(8 * GIB, 64 * GIB)
    assert small.weights[0] > 3 * GIB and sum(small.on_device([0]).values()) <= 0.9 * 8 * GIB
    with pytest.raises(AbreastError, match=r"off the GPU need .* but 4.00 GiB is free under RAM"):
        plan_on_a_gpu(8 * GIB, 4 * GIB)
