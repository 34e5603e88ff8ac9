"""Qwen3-Embedding and Qwen3-Reranker, against transformers used as their model cards use it."""

import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

from abreast import LLM

from support.checkpoints import EOS, edit_tensors, write_checkpoint
from support.encoders import embedded, oracle_states, scored, sigmoid, unit, write_modules
from support.gpus import on_gpu

TEXTS = ["a", "北京", "A text that shares its start with the next. " * 3, "A text that shares its start with nothing."]
PAIRS = [("Which river?", it) for it in TEXTS]
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
NO, YES = 260, 261
AS_IN_VLLM = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"]}
AS_IN_VLLM |= {"is_original_qwen3_reranker": True}


def edit_tokenizer(folder, change):
    change(core := tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
    core.save(str(folder / "tokenizer.json"))
    return core


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp("qwen3"), "qwen3", shards=1, head_dim=16, tie_word_embeddings=True
    )
    edit_tokenizer(folder, lambda core: core.add_tokens(["no", "yes"]))
    edit_tokenizer(folder, lambda core: setattr(core, "post_processor", tokenizers.processors.ByteLevel()))
    return folder


@pytest.fixture(scope="module")
def embedding(causal, tmp_path_factory):
    """As published: no prefix on the names, no head, and a tokenizer that appends the token that is pooled."""
    folder = shutil.copytree(causal, tmp_path_factory.mktemp("embedding") / "model")
    edit_tensors(folder, lambda it: [it.update({name.removeprefix("model."): it.pop(name)}) for name in list(it)])
    appends = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    edit_tokenizer(folder, lambda core: setattr(core, "post_processor", appends))
    return write_modules(folder, ("Pooling", {"pooling_mode_lasttoken": True}), ("Normalize", None))


def last_states(folder, texts, limit=None):
    return unit(np.array([it[-1] for it in oracle_states(folder, texts, limit)]))


@torch.no_grad()
def margins(folder, pairs, instruction=INSTRUCTION, limit=1000):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    core, found = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), []
    for query, document in pairs:
        text = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        before, own, after = (core.encode(it).ids for it in (PREFIX, text, SUFFIX))
        logits = model(torch.tensor([before + own[: limit - len(before) - len(after)] + after])).logits[0, -1]
        found.append((logits[YES] - logits[NO]).item())
    return np.array(found)


@pytest.mark.parametrize(("backend", "tolerance"), [("cpu", 1e-3), ("torch", 1e-5)])
def test_the_embedding_is_the_last_state_at_length_1(embedding, backend, tolerance):
    with LLM(embedding, device="cpu", backend=backend) as llm:
        assert_allclose(embedded(llm, TEXTS), last_states(embedding, TEXTS), atol=tolerance)
        cut = embedded(llm, TEXTS, truncate_prompt_tokens=5, dimensions=32)
        assert_allclose(cut, unit(last_states(embedding, TEXTS, 5)[:, :32]), atol=2 * tolerance)
        llm._engine.run_worst_step()


def test_chunks_the_prefix_cache_and_preemption_keep_the_bits(embedding):
    with LLM(embedding, device="cpu", enable_prefix_caching=False) as llm:
        alone = np.concatenate([embedded(llm, it) for it in TEXTS])
    with LLM(
        embedding, device="cpu", max_num_batched_tokens=23, max_model_len=160, kv_cache_memory_bytes=70_000
    ) as llm:
        assert_array_equal(embedded(llm, TEXTS * 5), np.tile(alone, (5, 1)))
        assert llm.embed(TEXTS[2])[0].num_cached_tokens == 128


@pytest.mark.parametrize(
    "options", [{"task": "embed"}, {"runner": "pooling"}, {"runner": "pooling", "convert": "embed"}]
)
def test_a_decoder_embeds_when_asked(causal, options):
    with LLM(causal, device="cpu", **options) as llm:
        assert_allclose(embedded(llm, TEXTS[:2]), last_states(causal, TEXTS[:2]), atol=1e-3)
        with pytest.raises(ValueError, match="The text is empty"):
            llm.embed("")


@pytest.mark.parametrize("options", [{"task": "score"}, {"hf_overrides": AS_IN_VLLM, "backend": "torch"}])
def test_the_original_reranker_weighs_yes_against_no(causal, options):
    with LLM(causal, device="cpu", **options) as llm:
        assert_allclose(scores := scored(llm, PAIRS), sigmoid(margins(causal, PAIRS)), atol=2e-3)
        ranked = llm.rerank(PAIRS[0][0], TEXTS[2:3], instruction="Find rivers", truncate_prompt_tokens=300)
        assert_allclose(ranked[0].score, sigmoid(margins(causal, PAIRS[2:3], "Find rivers", 300)), atol=2e-3)
        whole = f"{PREFIX}<Instruct>: {INSTRUCTION}\n<Query>: {PAIRS[0][0]}\n", f"<Document>: {PAIRS[0][1]}{SUFFIX}"
        assert_allclose(scored(llm, [whole]), scores[0], atol=1e-5)


def test_the_files_of_a_reranker_name_its_tokens_and_activation(causal, tmp_path):
    folder = shutil.copytree(causal, tmp_path / "model")
    model = {"prompts": {"query": "Find"}, "default_prompt_name": "query", "activation_fn": "torch.nn.Identity"}
    write_modules(folder, ("LogitScore", {"true_token_id": YES, "false_token_id": NO}), model=model)
    with LLM(folder, device="cpu") as llm:
        assert_allclose(scored(llm, PAIRS), margins(causal, PAIRS, "Find"), atol=1e-2)
    with LLM(folder, device="cpu", task="generate") as llm:
        assert llm.generate("a")[0].outputs[0].token_ids
    write_modules(folder, ("LogitScore", {"true_token_id": 49, "false_token_id": 48}))
    with pytest.raises(ValueError, match="only Qwen3-Reranker's prompt"):
        LLM(folder)


def test_the_reranker_as_a_classifier(causal, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(causal, num_labels=1, dtype=torch.float32)
    table = model.model.embed_tokens.weight.data
    model.score.weight.data[0] = table[YES] - table[NO]
    model.save_pretrained(tmp_path)
    shutil.copy(causal / "tokenizer.json", tmp_path)
    with LLM(tmp_path, device="cpu") as llm:
        assert_allclose(scored(llm, PAIRS), sigmoid(margins(causal, PAIRS)), atol=2e-3)


def test_a_decoder_is_pooled_only_by_its_last_token(causal, tmp_path):
    with pytest.raises(ValueError, match="asks for mean"):
        LLM(write_modules(shutil.copytree(causal, tmp_path / "model"), ("Pooling", {"pooling_mode": "mean"})))


@pytest.mark.slow
def test_quantized_streamed_on_ranks_and_on_the_path_of_a_gpu(embedding, causal, gpu, keep):
    for folder, task, run, inputs in ((embedding, "embed", embedded, TEXTS), (causal, "rerank", scored, PAIRS)):
        with LLM(folder, device="cpu", task=task) as llm:
            expected = run(llm, inputs)
        with LLM(folder, device="cpu", task=task, quantization="int8") as llm:
            assert_allclose(run(llm, inputs), expected, atol=0.05)
        with LLM(folder, device="cpu", task=task, tensor_parallel_size=2) as llm:
            assert_array_equal(run(llm, inputs), expected)
        with LLM(folder, device="cpu", task=task, data_parallel_size=2) as llm:
            assert_array_equal(run(llm, inputs), expected)
        keep(0.0)
        with LLM(folder, device="cpu", task=task) as llm:
            assert_array_equal(run(llm, inputs), expected)
        keep(1.0)
    with on_gpu(embedding, gpu) as llm:
        assert_allclose(embedded(llm, TEXTS[:2]), last_states(embedding, TEXTS[:2]), atol=1e-4)
