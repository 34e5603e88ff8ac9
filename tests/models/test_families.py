"""Every family and RoPE scaling against transformers, by value."""

import json
import re

import numpy as np
import pytest
import torch

from abreast import LLM, AbreastError
from abreast.checkpoint.model_config import ModelConfig
from abreast.models import FAMILIES, build_program

from support.checkpoints import (
    EOS,
    ROWS,
    SHAPE,
    TOKENS,
    edit_json,
    edit_tensors,
    oracle_logprobs,
    own_logprobs,
    random_ids,
    write_checkpoint,
)

IDS = random_ids(300)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
MOE = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "head_dim": 24}
FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA = {"num_hidden_layers": 3, "head_dim": 24, "sliding_window": 40, "query_pre_attn_scalar": 30}
GEMMA3_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 5e4, "rope_local_base_freq": 500.0}


def scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


CASES = {
    "llama": ("llama", {}),
    "llama f16 tied": ("llama", {"dtype": torch.float16, "tie_word_embeddings": True}),
    "llama f32 biases": ("llama", {"dtype": torch.float32, "attention_bias": True, "mlp_bias": True}),
    "llama odd sizes": ("llama", {"intermediate_size": 37, "head_dim": 10, "vocab_size": 263, "hidden_act": "gelu"}),
    "llama one kv head each": ("llama", {"num_key_value_heads": 6}),
    "linear": ("llama", scaled("linear", factor=3.0)),
    "llama3": ("llama", scaled("llama3", **LLAMA3)),
    "yarn": ("llama", scaled("yarn", **YARN)),
    "yarn tuned": ("qwen2", scaled("yarn", **YARN, beta_fast=8.0, beta_slow=2.0, attention_factor=1.3, truncate=False)),
    "yarn mscale": ("llama", scaled("yarn", **YARN, mscale=1.5, mscale_all_dim=0.5)),
    "qwen2": ("qwen2", {}),
    "qwen2 window": ("qwen2", WINDOW),
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "qwen3 window bias": ("qwen3", {"head_dim": 32, "attention_bias": True, **WINDOW}),
    "mistral": ("mistral", {"sliding_window": 40, "head_dim": 24}),
    "mistral no window": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 33, "intermediate_size": 72}),
    "qwen3_moe": ("qwen3_moe", {**MOE, "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 40}),
    "qwen3_moe partly dense": (
        "qwen3_moe",
        {**MOE, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "mistral mixed layers": ("ministral", {"sliding_window": 40, "head_dim": 16, "layer_types": [FULL, SLIDING]}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma2 without caps": ("gemma2", {**GEMMA, "attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma3_text": ("gemma3_text", {**GEMMA, "sliding_window_pattern": 2, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3", {**GEMMA, **GEMMA3_ROPE, "layer_types": [SLIDING, SLIDING, FULL]}),
    "gpt_neox": ("gpt_neox", {"dtype": torch.float16}),
    "gpt_neox serial tied": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 0.5, "tie_word_embeddings": True},
    ),
    "gpt2": ("gpt2", {"dtype": torch.float32}),
    "gpt2 bf16 variant": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "relu"},
    ),
}


def logprobs(folder, **options):
    with LLM(folder, device="cpu", **options) as llm:
        return own_logprobs(llm, IDS)


@pytest.mark.parametrize(("family", "settings"), CASES.values(), ids=CASES)
def test_logprobs_match_transformers(tmp_path, family, settings):
    write_checkpoint(tmp_path, family, **settings)
    expected = oracle_logprobs(tmp_path, IDS)[:-1, :TOKENS]
    assert np.abs(logprobs(tmp_path, backend="torch") - expected).max() < 3e-4
    # A key that lies on the edge between two halves may round the other way, so single values are a little further off.
    in_floats = logprobs(tmp_path, dtype="float32")
    error = np.abs(in_floats - oracle_logprobs(tmp_path, IDS, half_cache=True)[:-1, :TOKENS])
    assert error.max() < 1e-2 and error.mean() < 3e-4
    # Fixed point adds little to what the cache's halves cost. Either can tip a router, so the worst 5% are left out.
    fixed, floating = (np.quantile(np.abs(it - expected), [0.5, 0.95]) for it in (logprobs(tmp_path), in_floats))
    assert (fixed < 1.5 * floating).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gpt_neox", "mistral mixed layers"])
def test_ranks_give_the_bits_of_one_and_torch_follows(tmp_path, name):
    write_checkpoint(tmp_path, CASES[name][0], **CASES[name][1])
    for options, sizes in (({}, (2, 3, 5)), ({"quantization": "int8"}, (2,))):
        whole = logprobs(tmp_path, **options)
        assert all(np.array_equal(logprobs(tmp_path, tensor_parallel_size=size, **options), whole) for size in sizes)
    expected = oracle_logprobs(tmp_path, IDS)[:-1, :TOKENS]
    assert np.abs(logprobs(tmp_path, backend="torch", tensor_parallel_size=3) - expected).max() < 3e-4


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gpt_neox"])
def test_the_bits_follow_neither_the_steps_nor_the_threads_nor_the_size_of_the_kv_cache(tmp_path, name):
    write_checkpoint(tmp_path, CASES[name][0], **CASES[name][1])
    small = {"max_num_batched_tokens": 23, "num_threads": 3, "max_num_seqs": 1, "max_model_len": 320}
    assert np.array_equal(logprobs(tmp_path, **small), logprobs(tmp_path))


def test_gemma3_as_published_and_as_saved_now(tmp_path):
    """The published config is sparse and spells RoPE the old way. The vision tower is not even read."""
    write_checkpoint(tmp_path, "gemma3", **CASES["gemma3"][1])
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
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"audio_tower.{len(tensors)}": torch.ones(1)}))
    with pytest.raises(AbreastError, match="audio_tower"):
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
    write_checkpoint(tmp_path, "ministral", **CASES["mistral mixed layers"][1])
    assert np.array_equal(logprobs(tmp_path, hf_overrides={"model_type": "mistral"}), logprobs(tmp_path))


def test_every_family_has_a_case():
    assert {family for family, _ in CASES.values()} == FAMILIES.keys()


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
        ({"rope_scaling": {"type": "invented", "factor": 2}}, "invented.*linear, llama3 or yarn"),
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
        ({"model_type": "chatglm"}, "chatglm.*llama, ministral, mistral, mixtral, qwen2"),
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
