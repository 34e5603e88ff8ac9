"""What the files of sentence-transformers say is done, or refused by name."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

from abreast import LLM

from support.encoders import (
    TEXTS,
    embedded,
    oracle_logits,
    oracle_states,
    scored,
    unit,
    write_cross_encoder,
    write_modules,
)

MEAN = "Pooling", {"word_embedding_dimension": 72, "pooling_mode_mean_tokens": True}
IDENTITY = "torch.nn.modules.linear.Identity"


def write_dense(folder, outputs, inputs):
    rng = np.random.default_rng(0)
    weight, bias = (rng.standard_normal(shape, np.float32) / 8 for shape in ((outputs, inputs), outputs))
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "model.safetensors")
    return weight, bias


def test_older_keys_then_dense_then_normalize(copy):
    pooling = {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}
    dense = {"in_features": 144, "out_features": 20, "activation_function": "torch.nn.modules.activation.Tanh"}
    write_modules(copy, ("Pooling", pooling), ("Dense", dense), ("Normalize", None))
    weight, bias = write_dense(copy / "2_Dense", 20, 144)
    pooled = np.array([[*it[0], *it.max(0)] for it in oracle_states(copy, TEXTS)])
    expected = np.tanh(pooled @ weight.T + bias)
    with LLM(copy, device="cpu", dtype="float32") as llm:
        assert llm._engine.model.embedding_size == 20
        assert_allclose(embedded(llm, TEXTS), unit(expected), atol=1e-5)
        assert_allclose(embedded(llm, TEXTS, dimensions=7), unit(expected[:, :7]), atol=1e-5)


def test_prompts_case_and_length(copy, embedder):
    model = {"prompts": {"query": "Ask ", "document": ""}, "default_prompt_name": "query", "truncate_dim": 50}
    write_modules(copy, MEAN, text={"max_seq_length": 12, "do_lower_case": True}, model=model)
    with LLM(copy, device="cpu") as llm:
        assert_array_equal(embedded(llm, "ME"), embedded(embedder, "ask me")[:, :50])
        assert_array_equal(embedded(llm, "ME", prompt_name="document"), embedded(embedder, "me", dimensions=50))
        with pytest.raises(ValueError, match=r"It has query, document. Did you mean 'query'"):
            llm.embed("me", prompt_name="querry")
        with pytest.raises(ValueError, match=r"has 13 tokens.* is 12 tokens"):
            llm.embed("a" * 8)
    with LLM(copy, device="cpu", max_model_len=13) as llm:
        assert len(llm.embed("a" * 8)[0].prompt_token_ids) == 13


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({"sbert_ce_default_activation_function": IDENTITY}, None),
        ({"sentence_transformers": {"activation_fn": IDENTITY}}, None),
        ({}, {"model_type": "CrossEncoder", "activation_fn": IDENTITY}),
    ],
)
def test_each_spelling_of_a_cross_encoders_activation(tmp_path, settings, model):
    write_cross_encoder(tmp_path, **settings)
    if model:
        write_modules(tmp_path, model=model)
    with LLM(tmp_path, device="cpu") as llm:
        assert_allclose(scored(llm, [("a", "b")]), oracle_logits(tmp_path, [("a", "b")]), atol=1e-5)


@pytest.mark.parametrize(
    ("modules", "files", "named"),
    [
        ([MEAN, ("LayerNorm", {})], {}, "'LayerNorm' as module 2"),
        ([("Dense", {})], {}, "'Dense' as module 1"),
        ([("Pooling", None)], {}, "1_Pooling/config.json is missing"),
        ([("Pooling", {"pooling_mode": "median"})], {}, "pooling_mode in .*1_Pooling"),
        ([MEAN, ("Dense", {"use_residual": True})], {}, "use_residual"),
        ([MEAN, ("Dense", {"in_features": 72, "out_features": 3})], {}, "lacks linear.bias as floats of shape .3."),
        ([MEAN, ("Dense", {"in_features": 8, "out_features": 4})], {}, "takes 8 features, and .* gives 72"),
        ([MEAN, ("Dense", {"out_features": 4, "activation_function": "my.Swish"})], {}, "my.Swish"),
        ([MEAN], {"model": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ([MEAN], {"model": {"default_prompt_name": "query"}}, "default_prompt_name"),
        ([MEAN], {"model": {"prompts": {"query": 3}}}, "prompts in"),
        ([MEAN], {"text": {"query_length": 32}}, "query_length"),
        ([MEAN], {"text": {"max_seq_length": "long"}}, "max_seq_length in"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(copy, modules, files, named):
    write_modules(copy, *modules, **files)
    if (copy / "2_Dense").exists():
        write_dense(copy / "2_Dense", 4, 8)
    with pytest.raises(ValueError, match=named):
        LLM(copy)


@pytest.mark.parametrize("text", ["", "{}", "[3]", '[{"type": "a"}]', '[{"type": "a", "path": "../other"}]'])
def test_a_damaged_list_of_modules(copy, text):
    (copy / "modules.json").write_text(text)
    with pytest.raises(ValueError, match=r"modules.json must be a JSON list"):
        LLM(copy)
