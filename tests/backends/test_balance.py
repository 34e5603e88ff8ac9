"""Channels of very different sizes cost the cpu backend no accuracy. The oracle is transformers in float32."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers

from abreast import LLM
from abreast.backends.base import Shard
from abreast.backends.cpu.balance.shard import balanced
from abreast.backends.cpu.compiler.target import Target
from abreast.backends.cpu.weights.fixed_point import forms
from abreast.checkpoint.stored import StoredWeights
from abreast.options.config import EngineConfig
from abreast.runner import select
from abreast.runner.model import open_model
from abreast.system import disk_cache

from support.checkpoints import TOKENS, edit_tensors, oracle_logprobs, own_logprobs, random_ids, write_checkpoint

IDS = random_ids(60)
ROWS, COLUMNS = 0, 1
READERS = "[qkv]_proj|gate_proj|up_proj"
OWN_HEADS = {"num_key_value_heads": 6}
LATENT = {**OWN_HEADS, "kv_lora_rank": 96, "q_lora_rank": 32, "qk_nope_head_dim": 96, "dim_model_base": 96}
SHARED_KV = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 2}
SHARED_KV |= {"global_head_dim": 16, "hidden_size_per_layer_input": 0}
CASES = {
    "norms": ("llama", {}, ("layernorm", ROWS), (READERS, COLUMNS)),
    "tied head": ("llama", {"tie_word_embeddings": True}, ("model.norm", ROWS), ("embed_tokens", COLUMNS)),
    "up and down": ("llama", {}, ("up_proj", ROWS), ("down_proj", COLUMNS)),
    "values": ("qwen2", OWN_HEADS, ("v_proj", ROWS), ("o_proj", COLUMNS)),
    "keys": ("llama", OWN_HEADS, ("k_proj", ROWS), ("q_proj", ROWS)),
    "key norms": ("qwen3", {"head_dim": 16}, ("k_norm", ROWS), ("q_norm", ROWS)),
    "experts": ("mixtral", {}, (r"\.[0-3]\.w3", ROWS), (r"\.[0-3]\.w2", COLUMNS)),
    "1 + w": ("gemma2", {"head_dim": 16}, ("input_layernorm|pre_feedforward", ROWS), (READERS, COLUMNS)),
    "transposed": ("gpt2", {}, ("ln_[12]", ROWS), ("c_attn.weight|c_fc.weight", ROWS)),
    "shared keys": ("gemma4_text", SHARED_KV, ("k_norm", ROWS), ("q_norm", ROWS)),
    "latents": ("minicpm3", LATENT, ("kv_a_layernorm", ROWS), ("kv_b_proj", COLUMNS)),
    "keys of latents": ("minicpm3", LATENT, ("kv_b_proj", ROWS), ("q_b_proj", ROWS)),
}
"""A family, its settings, the tensors whose channels are multiplied, and those whose channels are divided."""
FEW, HALF = [3, 11], [channel for channel in range(96) if channel % 8 < 4]
"""Both hold whole pairs of RoPE."""
Q16 = {"bf16": "q16"}


@pytest.fixture(autouse=True)
def in_fixed_point_on_any_cpu(pytestconfig, monkeypatch):
    if pytestconfig.getoption("--device") != "cpu":
        pytest.skip("this is no check of a GPU")
    monkeypatch.setattr(select, "forms", lambda target, dtype: Q16)


def unbalance(folder, case, channels, power):
    family, _, *sides = CASES[case]
    changed = set()

    def change(tensors):
        for (pattern, axis), factor in zip(sides, (2.0**power, 2.0**-power), strict=True):
            for name in filter(re.compile(pattern).search, tensors):
                tensor = tensors[name].movedim(axis, 0)
                plus = 1 if family == "gemma2" and tensor.ndim == 1 else 0
                own = [channel for channel in channels if channel < len(tensor)]
                tensor[own] = ((tensor[own].float() + plus) * factor - plus).to(tensor.dtype)
                changed.add(pattern)

    edit_tensors(folder, change)
    assert len(changed) == 2
    return folder


def logprobs(folder, **options):
    with LLM(folder, device="cpu", max_logprobs=-1, **options) as llm:
        return own_logprobs(llm, IDS)


def error(folder, rows):
    return np.abs(rows - oracle_logprobs(folder, IDS)[:-1, :TOKENS]).mean()


def error_of_bfloat16(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    with torch.no_grad():
        return error(folder, model(torch.tensor([IDS])).logits[0, :-1].double().log_softmax(-1)[:, :TOKENS].numpy())


def balance(folder):
    model = open_model(EngineConfig(folder))
    return model.program, *balanced(Shard(model.program, model.source, TOKENS), Q16)


@pytest.mark.parametrize(
    "case", [name if name in ("norms", "keys") else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_the_error_is_far_under_that_of_bfloat16(tmp_path, case):
    plain = write_checkpoint(tmp_path / "plain", CASES[case][0], **CASES[case][1])
    for index, (channels, power) in enumerate([(FEW, 14), (FEW, -14), (HALF, 12), (HALF, 5)]):
        folder = unbalance(shutil.copytree(plain, tmp_path / str(index)), case, channels, power)
        assert error(folder, logprobs(folder)) < error_of_bfloat16(folder) / 4, (len(channels), power)


@pytest.mark.slow
@pytest.mark.parametrize("in_bytes", [False, True])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantizing_at_load_loses_no_more_than_without_such_channels(tiny, folder, monkeypatch, quantization, in_bytes):
    monkeypatch.setattr(select, "forms", lambda target, dtype: {"i8": "q8", "i4": "q4"} if in_bytes else {})
    unbalance(unbalance(folder, "norms", FEW, 14), "up and down", HALF, -12)
    usual = error(tiny, logprobs(tiny, quantization=quantization))
    assert error(folder, logprobs(folder, quantization=quantization)) < 1.3 * usual


@pytest.mark.slow
def test_ranks_give_the_same_bits(folder, monkeypatch):
    """Three ranks share two KV heads."""
    monkeypatch.setattr(select, "forms", forms)
    for case, channels, power in ("norms", FEW, 14), ("up and down", HALF, 12), ("values", [5, 20], 14):
        unbalance(folder, case, channels, power)
    unbalance(folder, "keys", [19, 27], -14)
    rows = logprobs(folder)
    assert np.array_equal(logprobs(folder, tensor_parallel_size=3), rows)
    assert not forms(Target.host()) or error(folder, rows) < error_of_bfloat16(folder) / 4


@pytest.mark.slow
def test_a_rotated_key_that_would_overflow_float16_on_any_ranks(tmp_path):
    folder = write_checkpoint(tmp_path, "minicpm3", **LATENT)
    usual, pair = error(folder, logprobs(folder)), [96 + 3, 96 + 19]

    def change(tensors):
        for name, tensor in tensors.items():
            if "kv_a_proj" in name or "q_b_proj" in name:  # a head's query is laid out like the latent and its key
                tensor.view(-1, 96 + 32, tensor.shape[1])[:, pair] *= 2.0 ** (17 if "kv_a" in name else -17)

    edit_tensors(folder, change)
    rows = logprobs(folder)
    assert error(folder, rows) < 1.3 * usual and np.array_equal(logprobs(folder, tensor_parallel_size=2), rows)


def test_a_well_conditioned_model_is_left_as_it_is(tiny):
    plain, program, source = balance(tiny)
    assert program is plain and {source.dtype(it) for op in program.head for it in op.matrices} == {"q16"}


def one_row_keeps_its_size(weight):
    weight[:, 3] *= 2.0**-14
    weight[7, 3] = 0.2


def some_rows_have_a_large_weight(weight):
    weight[::4, 3] *= 2.0**14


@pytest.mark.parametrize(
    ("change", "form"),
    [
        (lambda weight: weight[:, 3].mul_(2.0**-14), "q16"),
        (lambda weight: weight[::2].mul_(2.0**14), "q16"),
        (lambda weight: weight[:, 3].zero_(), "bf16"),
        (one_row_keeps_its_size, "bf16"),
        (some_rows_have_a_large_weight, "bf16"),
    ],
)
def test_only_a_layer_that_cannot_be_evened_out_keeps_its_floats(folder, change, form):
    name = "model.layers.1.mlp.down_proj.weight"
    edit_tensors(folder, lambda tensors: name in tensors and change(tensors[name]))
    _, program, source = balance(folder)
    found = {it.name: source.dtype(it) for it in program.weights() if "proj" in it.name}
    assert found.pop(name) == form and set(found.values()) == {"q16"}


def test_a_restart_reads_no_tensor_unless_what_was_measured_is_damaged(folder, empty_disk_cache, monkeypatch):
    plain, expected, _ = balance(unbalance(folder, "norms", FEW, 14))
    with monkeypatch.context() as patch:
        patch.setattr(StoredWeights, "blocks", None)
        assert balance(folder)[1] == expected != plain
    (path,) = empty_disk_cache.glob(f"converted/*/{disk_cache.MANIFEST}")
    manifest = json.loads(path.read_text())
    manifest["notes"]["text"] = "[[], [], []]"
    path.write_text(json.dumps(manifest))
    assert balance(folder)[1] == expected
