"""Adapters that PEFT wrote, against PEFT, by value."""

import functools
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from abreast import LLM, LoRARequest, SamplingParams
from abreast.backends.cpu.weights import packing
from abreast.backends.cuda.executor import GpuExecutor
from abreast.backends.cuda.graphs import Graphs
from abreast.backends.cuda.self_test import SelfTest
from abreast.backends.torch.table import SAMPLING
from abreast.program.ops import LowRank
from abreast.runner import start

from support import checkpoints, gguf_files
from support.adapters import adapted_logprobs, peft_logprobs, write_adapter
from support.cases import CASES, LEADING
from support.checkpoints import TOKENS, edit_tensors, logprobs, oracle_logprobs, own_logprobs
from support.engines import script
from support.gpus import Crossings, on_gpu

IDS = checkpoints.IDS[:70]
QUANTIZED = Path(__file__).parent.parent / "fixtures/quantized"


@pytest.fixture(scope="module")
def expected(tiny, adapters):
    rows = np.stack([oracle_logprobs(tiny, IDS)[:-1, :TOKENS], *(peft_logprobs(tiny, it, IDS) for it in adapters)])
    assert (np.abs(rows[1:] - rows[0]).mean((1, 2)) > 0.1).all()
    return rows


def with_adapters(folder, adapters, ids=IDS, **options):
    with LLM(folder, **{"device": "cpu", "enable_lora": True, "max_lora_rank": 20} | options) as llm:
        return adapted_logprobs(llm, [None, *adapters], ids)


def test_a_batch_of_adapters_matches_peft(tiny, adapters, lora_llm, expected):
    assert np.abs(with_adapters(tiny, adapters, backend="torch") - expected).max() < 3e-4
    in_floats = with_adapters(tiny, adapters, dtype="float32")
    error = np.abs(in_floats[1:] - [peft_logprobs(tiny, it, IDS, half_cache=True) for it in adapters])
    assert error.max() < 1e-2 and error.mean() < 3e-4
    # Factors in float16 add little to what the cache's halves cost.
    usual = adapted_logprobs(lora_llm, [None, *adapters], IDS)
    assert (np.abs(usual - expected).mean((1, 2)) < 1.5 * np.abs(in_floats - expected).mean((1, 2))).all()


def test_an_adapter_as_the_model_finds_its_base(tiny, adapters, lora_llm):
    wanted = adapted_logprobs(lora_llm, adapters[2:3], IDS)[0]
    for model, options in (adapters[2].path, {}), (tiny, {"lora_path": adapters[2].path}):
        with LLM(model, device="cpu", **options) as llm:
            assert np.array_equal(own_logprobs(llm, IDS), wanted)
            assert len(llm._engine.executor.program.low_rank) == 2


def test_an_engine_without_adapters_has_none_of_their_ops(llm):
    assert not any(isinstance(op, LowRank) for op in llm._engine.executor.program.ops)
    assert not llm._engine.plan.adapters and not llm._engine.plan.cached_adapters


def every_layer(model):
    """That both we and PEFT take."""
    kinds = torch.nn.Linear, Conv1D
    layers = (name for name, it in model.named_modules() if type(it) in kinds and "kv_b_proj" not in name)
    return [name for name in layers if ".experts." not in name and "mixer.out_proj" not in name]


FAMILIES = [
    *("gpt2", "gpt_neox", "phi3", "cohere", "glm4", "gemma3", "gemma4_text", "mistral3", "qwen2_moe", "gpt_oss"),
    *("deepseek_v3", "qwen3_next", "qwen3_5", "lfm2", "nemotron_h"),
]
"""For transposed, fused and regrouped layers, towers, shared KV, experts, latent attention and recurrent state."""


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_layer_of_a_family(family, tmp_path):
    case = CASES.get(family) or LEADING[family]
    base = case.write(tmp_path / "base")
    adapter = write_adapter(base, tmp_path / "adapter", target_modules=every_layer)
    wanted = peft_logprobs(base, adapter, IDS)
    if case.publish:
        case.publish(base)
    plain, exact = with_adapters(base, [adapter], backend="torch")
    assert np.abs(exact - wanted).max() < 1e-3 and np.abs(plain - wanted).mean() > 0.1
    with LLM(base, device="cpu", enable_lora=True, enable_prefix_caching=False) as llm:
        rows = adapted_logprobs(llm, [None, adapter], IDS)
        params = SamplingParams(max_tokens=1, logprobs=0, seed=0)
        outputs = llm.generate([IDS[:-1]] * 2, params, lora_request=[None, adapter])
    assert np.median(np.abs(rows[1] - wanted)) < 5e-3
    for own, output in zip(rows, outputs, strict=True):  # here the last layers may skip the other rows
        ((token, entry),) = output.outputs[0].logprobs[0].items()
        assert entry.logprob == own[-1, token]
    with LLM(base, device="cpu") as llm:
        assert np.array_equal(own_logprobs(llm, IDS), rows[0])


@pytest.mark.slow
def test_a_base_that_is_quantized_at_load_or_streamed(tiny, adapters, expected, monkeypatch):
    int8 = with_adapters(tiny, adapters, quantization="int8")
    errors = np.abs(int8 - expected).mean((1, 2))
    assert 0 < errors.max() < 2 * errors[0] < 0.2

    plan = start.plan_memory
    monkeypatch.setattr(packing, "PIECE_BYTES", 16_000)
    monkeypatch.setattr("abreast.backends.cpu.weights.packed.MIB", 0)
    monkeypatch.setattr(start, "plan_memory", lambda *it: replace(p := plan(*it), limits=replace(p.limits, resident=0)))
    with LLM(tiny, device="cpu", enable_lora=True, max_lora_rank=20, quantization="int8") as llm:
        assert llm._engine.executor._weights.absent
        assert np.array_equal(adapted_logprobs(llm, [None, *adapters], IDS), int8)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["awq", "gptq-desc-act"])
def test_a_quantized_checkpoint_as_the_base(case, tmp_path):
    """The oracle is PEFT on the dequantized weights, which a product with the identity gives."""
    ids, options = [token % 64 for token in IDS[:24]], {"skip_tokenizer_init": True}
    with LLM(QUANTIZED / case, device="cpu", backend="torch", **options) as llm:
        weights, tensors = llm._engine.executor._weights, {}
        for it in llm._engine.model.program.weights():
            whole = weights.multiply(torch.eye(it.columns), weights[it], None).T if it.is_matrix else weights[it]
            tensors[it.name] = whole.contiguous().clone()
    (dense := tmp_path / "dense").mkdir()
    save_file(tensors, dense / "model.safetensors", {"format": "pt"})
    checkpoints.edit_json(Path(shutil.copy(QUANTIZED / case / "config.json", dense)), drop=["quantization_config"])
    adapter = write_adapter(dense, tmp_path / "adapter")
    plain, adapted = np.abs(
        with_adapters(QUANTIZED / case, [adapter], ids, **options) - peft_logprobs(dense, adapter, ids)
    )
    assert adapted.mean() < 0.05 * plain.mean()


def test_a_gguf_file_as_the_base(tiny, adapters, expected, tmp_path):
    """llama.cpp's files have other names, and the rows of each head's queries and keys in another order."""
    names = {"model.layers": "blk", "self_attn.o_proj": "attn_output", r"self_attn.(\w)_proj": r"attn_\1"}
    names |= {r"mlp.(\w+)_proj": r"ffn_\1", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    names |= {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
    tensors = {}
    for name, tensor in (pair for file in checkpoints.shards(tiny) for pair in load_file(file).items()):
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.view(-1, 2, 8, 96).transpose(1, 2).flatten(0, 2)
        tensors[functools.reduce(lambda it, old: re.sub(old, names[old], it), names, name)] = tensor.float().numpy()
    sizes = {"block_count": 2, "embedding_length": 96, "feed_forward_length": 160, "context_length": 1024}
    sizes |= {"attention.head_count": 6, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in sizes.items()}
    file = gguf_files.write(tmp_path / "tiny.gguf", metadata, tensors)
    assert np.abs(with_adapters(file, adapters, tokenizer=tiny, backend="torch") - expected).max() < 3e-4


def test_channels_that_are_balanced_or_all_but_dead(folder, tmp_path):
    """The cpu backend raises the base's dead channels of the KV cache by 2 ** 26, where an adapter's would overflow."""

    def unbalance(tensors):
        for name, tensor in tensors.items():
            if "input_layernorm" in name:
                tensor[[3, 11]] *= 2.0**12
            elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                tensor[:, [3, 11]] *= 2.0**-12
                tensor[[1, 9]] *= 1 if "q_proj" in name else 2.0**-30

    def follow(tensors):
        for name in (name for name in tensors if "self_attn" in name and "lora_A" in name and "o_proj" not in name):
            tensors[name][:, [3, 11]] *= 2.0**-12

    edit_tensors(folder, unbalance)
    adapter = write_adapter(folder, tmp_path / "adapter")
    edit_tensors(tmp_path / "adapter", follow)
    plain, adapted = with_adapters(folder, [adapter], checkpoints.IDS)
    assert np.array_equal(plain, logprobs(folder))
    assert np.abs(adapted - peft_logprobs(folder, adapter, checkpoints.IDS)).mean() < 3e-3


@pytest.mark.slow
def test_an_adapter_in_the_older_format(tiny, adapters, lora_llm, tmp_path):
    write_adapter(tiny, tmp_path, safe=False)
    assert (tmp_path / "adapter_model.bin").exists()
    old, new = adapted_logprobs(lora_llm, [LoRARequest("old", 1, tmp_path), adapters[0]], IDS)
    assert np.array_equal(old, new)


@pytest.mark.slow
@pytest.mark.parametrize("tuned", [True, False])
def test_on_a_gpu_and_in_a_graph(tiny, adapters, expected, gpu, tuned, monkeypatch):
    """With Triton's kernel, which takes its self-test here, and with the plain op."""
    choose, replay, crossings, own = SelfTest.choose, Graphs.replay, [], [None, adapters[1], adapters[3]]

    def only_lora(test, stages):
        tested = choose(test, [stage for stage in stages if isinstance(stage[0], LowRank)][:1]) if tuned else {SAMPLING}
        assert ("LoRA" in tested) == tuned
        return tested

    def watched(graphs, bucket):
        with Crossings() as watch:
            replay(graphs, bucket)
        crossings.append(watch.seen)

    if gpu == "cpu":
        monkeypatch.setattr(GpuExecutor, "_run_worst_step", lambda *_: None)
        monkeypatch.setattr("abreast.backends.cuda.footprint._BUCKETS", (4,))
    monkeypatch.setattr(SelfTest, "choose", only_lora)
    with on_gpu(tiny, gpu, enable_lora=True, max_loras=2, max_lora_rank=20, max_model_len=16) as llm:
        monkeypatch.setattr(Graphs, "replay", watched)
        script(monkeypatch, llm, [token for token in IDS[4:6] for _ in own])
        params = SamplingParams(max_tokens=2, logprobs=0, ignore_eos=True)
        outputs = llm.generate([IDS[:4]] * 3, params, lora_request=own)
    got = [
        [entry[token].logprob for entry, token in zip(it.outputs[0].logprobs, IDS[4:6], strict=True)] for it in outputs
    ]
    assert np.abs(got - expected[[0, 2, 4]][:, [3, 4], IDS[4:6]]).max() < 3e-4 and crossings == [[]]
