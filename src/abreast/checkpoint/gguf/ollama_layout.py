"""Ollama converts some models itself, with other keys and names. Their headers are brought to llama.cpp's form."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from abreast.checkpoint.gguf.header import Header
from abreast.core.errors import CheckpointError, brief

_MARKS = "vision.block_count", "rope.global.freq_base", "rope.local.freq_base", "ssm.v_head_reordered"
_NOT_FOR_TEXT = re.compile(r"(vision|mm|audio|image)[._].*|.*mrope.*|ssm\.v_head_reordered")
_TOWERS = "v.", "mm.", "mtp."
_KEYS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
_TENSORS = {
    "gemma3": {},
    "gptoss": {"attn_out": "attn_output", "attn_sinks": "attn_sinks.weight", "ffn_norm": "post_attention_norm"},
    "qwen35": {"ssm_dt": "ssm_dt.bias"},
    "qwen35moe": {"ssm_dt": "ssm_dt.bias"},
}
_MODULE = re.compile(r"(?<=\d\.)\w+")
_PRE_TOKENIZERS = {"gptoss": "gpt-4o", "qwen35": "qwen35", "qwen35moe": "qwen35"}
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages[(1 if system else 0):] %}"
    "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else 'user') + '\n' + (system if loop.first else '') }}"
    "{{ m.content | trim + '<end_of_turn>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"
)


def as_llama_cpp_writes(path: Path, header: Header) -> Header:
    """Any other header is returned as it is."""
    stored, name = header.metadata, str(header.metadata.get("general.architecture"))
    is_gemma = name == "gemma3" and "tokenizer.ggml.add_padding_token" in stored
    if name == "clip" or not (name == "gptoss" or is_gemma or any(f"{name}.{key}" in stored for key in _MARKS)):
        return header
    if name not in _TENSORS or (name.startswith("qwen") and stored.get(f"{name}.ssm.v_head_reordered") is not True):
        raise CheckpointError(
            f"{path} is a {brief(name)} model from Ollama's own converter, whose settings and tensors differ from "
            "llama.cpp's. Use a GGUF file of that model from the Hugging Face Hub, as owner/repo:Q4_K_M."
        )
    own = {key.removeprefix(f"{name}."): value for key, value in stored.items() if key.startswith(f"{name}.")}
    own = {_KEYS.get(key, key): value for key, value in own.items() if not _NOT_FOR_TEXT.fullmatch(key)}
    others = {key: value for key, value in stored.items() if not key.startswith(f"{name}.")}
    if str(others.get("tokenizer.ggml.pre", "default")) == "default":
        others["tokenizer.ggml.pre"] = _PRE_TOKENIZERS.get(name, "default")
    if name == "gemma3":
        own = _gemma3(own)
        others = {"tokenizer.chat_template": _GEMMA_TEMPLATE} | others | {"tokenizer.ggml.add_space_prefix": False}
    elif name == "gptoss":
        own = {"rope.scaling.type": "yarn"} | own
    usual = others["general.architecture"] = name.replace("gptoss", "gpt-oss")

    def renamed(tensor: str) -> str:
        new = _MODULE.sub(lambda found: _TENSORS[name].get(found[0], found[0]), tensor, 1)
        return tensor if new.endswith((".weight.weight", ".bias.bias")) else new

    kept = (replace(it, name=renamed(it.name)) for it in header.tensors.values() if not it.name.startswith(_TOWERS))
    tensors = {tensor.name: tensor for tensor in kept}
    return Header(others | {f"{usual}.{key}": value for key, value in own.items()}, tensors)


def _gemma3(own: dict[str, Any]) -> dict[str, Any]:
    """The files leave out what all sizes share, and the scaling for a long context. No size caps its logits."""
    usual: dict[str, Any] = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if np.array_equal(own.get("context_length", 0), 131072):
        usual |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return usual | own | {"final_logit_softcapping": 0.0}
