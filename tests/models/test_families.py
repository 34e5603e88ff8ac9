"""Every family and RoPE scaling against transformers, by value."""

import json

import numpy as np
import pytest
import torch

from abreast import LLM, AbreastError

from support.checkpoints import (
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
        ({"model_type": "chatglm"}, "chatglm.*llama, mistral, mixtral, qwen2"),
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
