"""Files from Ollama's converter and from older ones of llama.cpp's, imitated by rewriting those of the present one."""

import numpy as np
import pytest

from abreast.checkpoint.gguf.checkpoint import GgufCheckpoint
from abreast.options.config import EngineConfig
from abreast.runner.model import open_model

from support.checkpoints import logprobs
from support.gguf_files import random_model, write

TOWER = {"v.blk.0.attn_q.weight": np.ones((4, 4), np.float32), "mm.mm_soft_emb_norm.weight": np.ones(4, np.float32)}


def renamed(items, names):
    for old, new in names.items():
        items = {key.replace(old, new): value for key, value in items.items()}
    return items


def ollama_gemma3(metadata, tensors):
    left_out = ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon")
    metadata = renamed(metadata, {"freq_base_swa": "local.freq_base"}) | {f"gemma3.{it}": None for it in left_out}
    own = {"gemma3.vision.block_count": 1, "gemma3.mm.tokens_per_image": 4, "gemma3.final_logit_softcapping": 3.0}
    return metadata | own | {"tokenizer.chat_template": None}, tensors | TOWER


def ollama_gpt_oss(metadata, tensors):
    own = {"general.architecture": "gptoss", "gptoss.rope.scaling.type": None, "tokenizer.ggml.pre": "default"}
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}
    return renamed(metadata, {"gpt-oss": "gptoss"}) | own | {"gptoss.rope.scaling.yarn_truncate": None}, renamed(
        tensors, names
    )


def ollama_qwen35(metadata, tensors):
    own = {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True, "image_token_id": 9}
    own |= {"attention.head_count_kv": [0, 2, 0], "vision.block_count": 1}
    return metadata | {f"qwen35moe.{key}": it for key, it in own.items()}, renamed(tensors, {"dt.bias": "dt"}) | TOWER


def whole_latent_projection(metadata, tensors):
    for name in [name for name in tensors if "attn_k_b" in name]:
        keys, values = tensors.pop(name), tensors.pop(name.replace("_k_b", "_v_b"))
        tensors[name.replace("_k_b", "_kv_b")] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 40)
    for size in ("key", "value"):
        metadata[f"deepseek2.attention.{size}_length"] = metadata.pop(f"deepseek2.attention.{size}_length_mla")
    return metadata | {"deepseek2.expert_gating_func": None}, tensors


def delta_inputs_by_key_head(metadata, tensors):
    for name in [name for name in tensors if "attn_gate" in name]:
        parts = *np.split(tensors.pop(name.replace("_gate", "_qkv")), [42, 84]), tensors.pop(name)
        tensors[name.replace("attn_gate", "ssm_in")] = np.hstack([it.reshape(2, -1, 96) for it in parts]).reshape(
            -1, 96
        )
    return metadata, tensors


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("gemma3", ollama_gemma3),
        ("gpt_oss", ollama_gpt_oss),
        ("qwen3_5_moe", ollama_qwen35),
        ("deepseek_v3", whole_latent_projection),
        ("qwen3_next", delta_inputs_by_key_head),
    ],
)
def test_it_is_the_same_model(name, rewrite, tmp_path):
    metadata, tensors = random_model(name, tmp_path)
    if name == "gemma3":
        metadata |= {"gemma3.context_length": 131072, "gemma3.rope.freq_base": 1e6}
    files = (
        write(tmp_path / "present.gguf", metadata, tensors),
        write(tmp_path / "other.gguf", *rewrite(metadata, tensors)),
    )
    present, other = (logprobs(path, backend="torch", max_model_len=400) for path in files)
    assert np.abs(present - other).max() < 1e-4


def test_gemma_3_from_ollama_gets_its_chat_format(tmp_path):
    path = write(tmp_path / "model.gguf", *ollama_gemma3(*random_model("gemma3", tmp_path)))
    chat = [{"role": role, "content": f"{role} "} for role in ("system", "user", "assistant", "user")]
    tokenizer = open_model(EngineConfig(str(path)), for_chat=True).tokenizer
    turns = "user\nsystem \n\nuser", "model\nassistant", "user\nuser"
    expected = "<s>" + "".join(f"<start_of_turn>{turn}<end_of_turn>\n" for turn in turns) + "<start_of_turn>model\n"
    assert tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == expected


def test_the_first_files_of_deepseek_v3_get_their_groups(tmp_path):
    metadata, tensors = random_model("deepseek_v3", tmp_path)
    own = {"embedding_length": 7168, "expert_count": 256, "expert_group_count": None, "expert_group_used_count": None}
    path = write(tmp_path / "model.gguf", metadata | {f"deepseek2.{key}": it for key, it in own.items()}, tensors)
    config = GgufCheckpoint(path).config(None)
    assert (config.count("n_group"), config.count("topk_group")) == (8, 4)
