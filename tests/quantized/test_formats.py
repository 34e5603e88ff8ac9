"""Checkpoints that the formats' own makers wrote, against the model that their code dequantizes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from abreast import LLM, AbreastError, SamplingParams
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model

from support.checkpoints import edit_json, edit_tensors, own_logprobs
from support.engines import bits

FIXTURES = Path(__file__).parent.parent / "fixtures/quantized"
CASES = sorted(path.parent.name for path in FIXTURES.glob("*/config.json"))
IDS = [(7 * index + 3) % 64 for index in range(24)]
PROMPTS = [IDS[:1], IDS[:5], IDS * 3, IDS[3:]]
PARAMS = SamplingParams(seed=1, max_tokens=12, logprobs=2, prompt_logprobs=1, ignore_eos=True)


def load(folder, **options):
    return LLM(folder, **{"skip_tokenizer_init": True, "device": "cpu"} | options)


def error_of(folder, case, **options):
    with load(folder, **options) as llm:
        return np.abs(own_logprobs(llm, IDS) - np.load(FIXTURES / case / "expected.npy")[:-1]).max()


def copy(case, tmp_path, **changes):
    folder = Path(shutil.copytree(FIXTURES / case, tmp_path / case))
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_the_dequantized_model(case):
    # The cpu backend's error is that of its float16 cache.
    assert error_of(FIXTURES / case, case, backend="torch") < 1e-4 and error_of(FIXTURES / case, case) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("case", ["awq", "gptq-desc-act", "gptq-qwen3-moe", "ct-w4a16-asym", "ct-fp8-block", "ct-w8a8"])
def test_the_same_bits_in_any_batch_on_one_to_four_ranks(case):
    with load(FIXTURES / case, num_threads=1) as llm:
        alone = [bits(llm.generate([prompt], PARAMS)[0]) for prompt in PROMPTS]
    for size in range(1, 3 if case == "awq" else 5):  # that one has two heads, and five groups in its MLP
        with load(FIXTURES / case, tensor_parallel_size=size, max_num_batched_tokens=7 * size) as llm:
            assert [bits(output) for output in llm.generate(PROMPTS, PARAMS)] == alone


def test_weights_stay_small():
    for backend in ("cpu", "torch"):
        with load(FIXTURES / "awq", backend=backend) as llm:
            count = sum(len(weight.rows) * weight.columns for weight in llm._engine.model.program.weights())
            assert 8 * llm._engine.plan.weights[0] / count < 6.5  # with a float embedding and head


def test_old_checkpoints_keep_their_settings_beside_the_config_and_have_blank_biases(tmp_path):
    folder = copy("gptq-v1-4bit", tmp_path)
    edit_json(folder / "config.json", drop=["quantization_config"])
    with pytest.raises(AbreastError, match=r"are quantized.*no quantization_config"):
        load(folder)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": false}')

    def age(tensors):
        for name in [name for name in tensors if name.endswith("g_idx")]:
            del tensors[name]
        tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(160, dtype=torch.float16)

    edit_tensors(folder, age)
    assert error_of(folder, "gptq-v1-4bit", quantization="GPTQ") < 1e-2
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.bias"].fill_(1))
    with pytest.raises(AbreastError, match=r"extra tensor model.layers.0.mlp.up_proj.bias"):
        load(folder)


def test_plain_fp8_with_its_inverse_scales(tmp_path):
    folder = copy("ct-fp8-block", tmp_path)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [48, 32]})
    edit_tensors(
        folder, lambda all: all.update({f"{name}_inv": all.pop(name) for name in list(all) if "scale" in name})
    )
    assert error_of(folder, "ct-fp8-block") < 1e-2


def test_a_changed_setting_is_not_served_from_the_packed_file(tmp_path):
    folder = copy("gptq-v2-4bit", tmp_path)
    assert error_of(folder, "gptq-v2-4bit") < 1e-2
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    assert error_of(folder, "gptq-v2-4bit", hf_overrides={"quantization_config": settings}) > 0.1


def weights(**changes):
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | changes}}}


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("awq", {"version": "GEMV"}, "version='GEMV'"),
        ("awq", {"bits": 3}, "bits=3"),
        ("awq", {"zero_point": False}, "zero_point=False"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ("awq", {"group_size": 64}, r"qzeros as i32 \[1, 16\] where config.json implies i32 \[2, 16\]"),
        ("awq", {"group_size": "many"}, "group_size in .* must be"),
        ("gptq-v1-4bit", {"bits": 2}, "bits=2"),
        ("gptq-v1-4bit", {"bits": 8}, "qweight as i32"),
        ("gptq-v1-4bit", {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ("gptq-v1-4bit", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq-v1-4bit", {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        ("gptq-v1-4bit", {"dynamic": {"+:.*up_proj": {"bits": 8}}}, "dynamic="),
        ("gptq-v1-4bit", {"group_size": 20}, "group_size=20"),
        ("ct-w4a16", {"format": "nvfp4-pack-quantized"}, "format='nvfp4"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("ct-w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct-w4a16", weights(num_bits=2), "num_bits=2"),
        ("ct-w4a16", weights(type="float"), "num_bits=4"),
        ("ct-w4a16", weights(strategy="tensor_group"), "strategy='tensor_group'"),
        ("ct-w4a16", weights(symmetric=False), "lack .*weight_zero_point"),
        ("ct-w4a16", {"config_groups": {"g": {"targets": ["re:("], "weights": {"num_bits": 4}}}}, "regular expression"),
        ("ct-w4a16", {"config_groups": {}}, "no config group names it"),
    ],
)
def test_a_variant_without_a_reader_is_refused_by_name(tmp_path, case, changes, named):
    with pytest.raises(AbreastError, match=named):
        load(copy(case, tmp_path, **changes))


@pytest.mark.parametrize(
    ("case", "suffix", "value", "named"),
    [
        ("gptq-desc-act", "g_idx", 99, "g_idx, which does not make groups of 64"),
        ("awq", "scales", torch.inf, "scales in .* holds NaN or infinity"),
        ("ct-fp8", "weight", torch.nan, "weight in .* holds NaN"),
        ("ct-w4a16", "weight_shape", 3, "weight_shape, which is not"),
        ("awq", "qzeros", None, "lack model.layers.0.mlp.down_proj.qzeros"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, case, suffix, value, named):
    folder, name = copy(case, tmp_path), f"model.layers.0.mlp.down_proj.{suffix}"
    edit_tensors(
        folder, lambda tensors: tensors.pop(name) if value is None else tensors[name].view(-1)[:1].fill_(value)
    )
    with pytest.raises(AbreastError, match=named):
        load(folder)


def test_quantizing_at_load_takes_only_the_embedding_and_the_head():
    def dtypes(**options):
        model = open_model(EngineConfig(str(FIXTURES / "awq-partly"), skip_tokenizer_init=True, **options))
        return {it.name: model.source.dtype(it) for it in model.program.weights()}

    plain = dtypes()
    assert dtypes(quantization="int4") == plain | {"model.embed_tokens.weight": "i8", "lm_head.weight": "i8"} != plain
    assert 1e-3 < error_of(FIXTURES / "awq-partly", "awq-partly", quantization="int4") < 0.3


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_an_embedding_that_is_stored_quantized(tmp_path, backend):
    groups = json.loads((FIXTURES / "ct-w4a16/config.json").read_text())["quantization_config"]["config_groups"]
    table = {"targets": ["Embedding"], "weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}
    folder, name = copy("ct-w4a16", tmp_path, config_groups=groups | {"table": table}), "model.embed_tokens.weight"
    edit_tensors(folder, lambda it: it.update({name: (it[name].float() * 32).round().clamp(-128, 127) / 32}))
    with load(folder, backend=backend) as llm:
        expected = own_logprobs(llm, IDS)

    def quantize(tensors):
        tensors[f"{name}_scale"] = torch.full((len(tensors[name]), 1), 1 / 32)
        tensors[name] = (tensors[name] * 32).to(torch.int8)

    edit_tensors(folder, quantize)
    with load(folder, backend=backend) as llm:
        assert np.array_equal(own_logprobs(llm, IDS), expected)


def test_the_option_must_agree_with_the_checkpoint(tiny):
    load(FIXTURES / "awq", quantization="awq_marlin", load_format="dummy").close()
    for folder, asked, named in [
        (FIXTURES / "awq", "gptq", "with awq"),
        (tiny, "awq", "'int4'"),
    ]:
        with pytest.raises(AbreastError, match=named):
            load(folder, quantization=asked)
