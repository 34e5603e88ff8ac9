"""Configs and tensor names as people have them, and those that are refused."""

import json
import re

import numpy as np
import pytest
import torch

from abreast import LLM, AbreastError
from abreast.checkpoint.model_config import ModelConfig
from abreast.models import build_program

from support.cases import CASES
from support.cases.dense import GEMMA, GEMMA3_ROPE, YARN
from support.checkpoints import (
    EOS,
    IDS,
    ROWS,
    SHAPE,
    TOKENS,
    edit_json,
    edit_tensors,
    logprobs,
    oracle_logprobs,
    write_checkpoint,
)


def test_gemma3_as_published_and_as_saved_now(tmp_path):
    """The published config is sparse and spells RoPE the old way. The vision tower is not even read."""
    CASES["gemma3"].write(tmp_path)
    expected = logprobs(tmp_path)
    text = SHAPE | GEMMA | GEMMA3_ROPE | {"vocab_size": ROWS, "sliding_window_pattern": 3, "model_type": "gemma3_text"}
    edit_json(tmp_path / "config.json", drop=["tie_word_embeddings"], text_config=text)

    def rename(tensors):
        for name in list(tensors):
            value = tensors.pop(name)
            if "language_model" in name:
                tensors[re.sub(r"^.*language_model\.(model\.)?", prefix, name)] = value
            else:
                tensors[name] = value * torch.nan

    for prefix in ("model.language_model.", "language_model.model."):  # noqa: B007
        edit_tensors(tmp_path, rename)
        assert np.array_equal(logprobs(tmp_path), expected)
    with LLM(tmp_path, device="cpu") as llm:
        assert llm._engine.model.program.context == 1024 and EOS in llm._engine.model.eos
    wider = [
        logprobs(tmp_path, hf_overrides=it) for it in ({"sliding_window": 99}, {"text_config": {"sliding_window": 99}})
    ]
    assert np.array_equal(*wider) and not np.array_equal(wider[0], expected)
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"other_tower.{len(tensors)}": torch.ones(1)}))
    with pytest.raises(AbreastError, match="other_tower"):
        LLM(tmp_path)


def test_gpt_neox_as_first_published(tmp_path):
    write_checkpoint(tmp_path, "gpt_neox", shards=1, rotary_pct=0.5, rotary_emb_base=500)
    expected = logprobs(tmp_path)
    edit_json(tmp_path / "config.json", drop=["rope_parameters", "attention_bias"], rotary_pct=0.5, rotary_emb_base=500)
    extras = {"bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8), "masked_bias": torch.tensor(-1e9)}
    edit_tensors(tmp_path, lambda it: it.update({f"gpt_neox.layers.0.attention.{k}": v for k, v in extras.items()}))
    assert np.array_equal(logprobs(tmp_path), expected)
    assert not np.array_equal(logprobs(tmp_path, hf_overrides={"rotary_pct": 0.25}), expected)


def program_text(family, stored, **overrides):
    """What ranks compare, to find a host whose config differs."""
    return repr(build_program(ModelConfig(SHAPE | {"model_type": family, "vocab_size": ROWS} | stored, "", overrides)))


def test_programs_that_differ_only_in_rope_are_told_apart():
    assert program_text("llama", {"rope_theta": 500}) != program_text("llama", {"rope_theta": 600})


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_theta": 500, "partial_rotary_factor": 0.5}},
        {"rotary_emb_base": 500, "rope_theta": 500, "rotary_pct": 0.5, "partial_rotary_factor": 0.5},
    ],
)
def test_an_override_of_gpt_neox_rope_wins_in_any_spelling_and_changes_nothing_else(stored):
    plain = {"rotary_emb_base": 500, "rotary_pct": 0.5}
    for override, meaning in [
        ({"rope_scaling": None}, {}),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_scaling": {"type": "linear", "factor": 2}}),
        ({"rotary_emb_base": 600}, {"rotary_emb_base": 600}),
        ({"partial_rotary_factor": 1}, {"rotary_pct": 1}),
    ]:
        assert program_text("gpt_neox", stored, **override) == program_text("gpt_neox", plain | meaning), override


def test_mistral_takes_mixed_layers_under_its_own_model_type(tmp_path):
    CASES["mistral mixed layers"].write(tmp_path)
    assert np.array_equal(logprobs(tmp_path, hf_overrides={"model_type": "mistral"}), logprobs(tmp_path))


def test_every_spelling_of_a_scaling_gives_the_same_bits(folder):
    theta = {"rope_theta": 500000}
    spellings = [
        {"rope_scaling": {"type": "yarn", **YARN}, **theta},
        {"rope_scaling": {"rope_type": "yarn", **YARN}, **theta},
        {"rope_scaling": {"rope_type": "yarn", "type": "yarn", **YARN, **theta}},
        {"rope_parameters": {"rope_type": "yarn", **YARN}, **theta},
        {"rope_parameters": {"rope_type": "yarn", **YARN, **theta}, "rope_scaling": None},
    ]
    plain = logprobs(folder)
    results = [logprobs(folder, hf_overrides=spelling) for spelling in spellings] + [logprobs(folder, **spellings[0])]
    for spelling in spellings:
        edit_json(folder / "config.json", drop=["rope_parameters", "rope_scaling", "rope_theta"], **spelling)
        results.append(logprobs(folder))
    results.append(logprobs(folder, hf_overrides={"rope_scaling": {"type": "yarn", **YARN}}))  # keeps the stored theta
    in_floats = logprobs(folder, dtype="float32")
    assert np.abs(in_floats - oracle_logprobs(folder, IDS, half_cache=True)[:-1, :TOKENS]).max() < 1e-2
    assert np.abs(results[0] - plain).max() > 0.1
    assert all(np.array_equal(result, results[0]) for result in [*results, logprobs(folder)])
    assert np.array_equal(logprobs(folder, hf_overrides={"rope_scaling": None, "rope_theta": 10000}), plain)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rope_scaling": {"type": "invented", "factor": 2}}, "invented.*linear, llama3, longrope or yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "twist": 3}}, "twist"),
        ({"rope_scaling": {"type": "linear"}}, "lacks factor"),
        ({"rope_scaling": {"factor": 2}}, "factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling.*dict"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"hidden_act": "tanh"}, "hidden_act"),
        ({"hidden_size": "96"}, "hidden_size.*whole number"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_key_value_heads": 4}, "no multiple"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"head_dim": 10**9}, "head_dim"),
        ({"model_type": "llama4"}, "llama4.*nearest type that runs is llama.*mistral3, mixtral"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, settings, named):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(AbreastError, match=named):
        LLM(folder)


def test_an_override_is_never_ignored(tiny):
    with pytest.raises(AbreastError, match=r"rms_norm_epsilon.*Did you mean 'rms_norm_eps'"):
        LLM(tiny, hf_overrides={"rms_norm_epsilon": 1})
    assert np.abs(logprobs(tiny, hf_overrides={"rms_norm_eps": 1}) - logprobs(tiny)).max() > 0.1


def test_gpt2_as_first_published_has_no_prefix_and_carries_its_masks(tmp_path):
    write_checkpoint(tmp_path, "gpt2", shards=1)
    expected = logprobs(tmp_path)

    def publish(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
        tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)

    edit_tensors(tmp_path, publish)
    assert np.array_equal(logprobs(tmp_path), expected)


def test_code_in_a_checkpoint_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({json.dumps(str(folder / 'ran'))}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    LLM(folder, trust_remote_code=True).close()
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("family", "nearest"),
    [("phi", "phi3"), ("olmo4", "olmo3"), ("Qwen2", "qwen2"), ("cohere2_vision", "cohere2"), ("t5", None), (7, None)],
)
def test_an_unsupported_type_is_told_the_nearest_and_of_remote_code_only_if_it_has_some(family, nearest):
    for stored in ({}, {"auto_map": {"AutoModel": "own.Model"}}):
        with pytest.raises(AbreastError) as caught:
            program_text(family, stored)
        assert re.findall(r"nearest type that runs is (\w+)", str(caught.value)) == ([nearest] if nearest else [])
        assert ("trust_remote_code" in str(caught.value)) == bool(stored)


@pytest.mark.parametrize("wrapped", [r"^", r"(?<=layers\.\d\.)"], ids=["the model", "each layer"])
def test_weights_saved_from_torch_compile(tiny, folder, wrapped):
    def wrap(tensors):
        tensors.update({re.sub(wrapped, "_orig_mod.", name): tensors.pop(name) for name in list(tensors)})

    edit_tensors(folder, wrap)
    assert np.array_equal(logprobs(folder), logprobs(tiny))


def test_a_merge_that_kept_its_bitsandbytes_config_loads_and_real_bitsandbytes_is_refused(tiny, folder, capsys):
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert np.array_equal(logprobs(folder), logprobs(tiny)) and "not quantized" in capsys.readouterr().err
    edit_tensors(folder, lambda it: it.update({f"{name}.absmax": torch.ones(1) for name in it if "proj" in name}))
    with pytest.raises(AbreastError, match=r"bitsandbytes.*not supported.*'int4'\.$"):
        LLM(folder)
    for path in folder.glob("model*"):  # as before a download
        path.unlink()
    with pytest.raises(AbreastError, match=r"hf_overrides=\{'quantization_config': None\}"):
        LLM(folder, load_format="dummy")
    LLM(folder, load_format="dummy", hf_overrides={"quantization_config": None}).close()
