"""The keywords that OpenCompass passes on to transformers, vLLM or LMDeploy, translated to our options."""

from collections.abc import Mapping
from typing import Any

from abreast.core.errors import ConfigError, brief
from abreast.core.notices import notice
from abreast.options.foreign import Foreign, ignored, refused

_ENGINE_NAMES = {
    "torch_dtype": "dtype",
    "cache_dir": "download_dir",
    "token": "hf_token",
    "tp": "tensor_parallel_size",
    "max_seq_len": "max_model_len",
}
_QUANTIZE = "set quantization to int8 or int4, or use a quantized checkpoint"
_ONE_ENGINE = "one engine loads the model once, and batches all that fits"
ENGINE_KEYS: dict[str, Foreign] = {
    **ignored("weights are read a block at a time", switches="low_cpu_mem_usage use_safetensors"),
    **ignored("each backend has one attention kernel", "attn_implementation", "use_flash_attention_2"),
    **ignored(_ONE_ENGINE, "max_batch_size"),
    **ignored("the context is as long as the items need", "session_len"),
    **ignored("the checkpoint's format is detected", "model_format"),
    **ignored("the memory plan sizes the KV cache and the steps", "cache_max_entry_count max_prefill_token_num"),
    **ignored("it chooses LMDeploy's own kernels", switches="eager_mode"),
    "quant_policy": refused("set kv_cache_dtype to int8", 0),
    "rope_scaling_factor": refused("give the rope_scaling of config.json in hf_overrides", 0, 1),
    **dict.fromkeys(("load_in_8bit", "load_in_4bit"), refused(_QUANTIZE, switch=True)),
    "quantization_config": refused(_QUANTIZE),
}
_SAMPLING_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "eos_token_id": "stop_token_ids"}
_SAMPLING_NAMES |= {"num_return_sequences": "n", "random_seed": "seed", "stop_words": "stop"}
SAMPLING_KEYS: dict[str, Foreign] = {
    **ignored("sequences are never padded, and always cached", "pad_token_id use_cache"),
    "num_beams": refused("replies are sampled or greedy, so leave it out", 1),
    **ignored("a reply is graded as text", "logprobs prompt_logprobs"),
    "truncate_prompt_tokens": refused("use --max-seq-len"),
    "detokenize": refused("a reply is graded as text, so leave it out", True),
}

MODEL_KEYS: dict[str, Foreign] = {
    **ignored(_ONE_ENGINE, "batch_size concurrency max_num_workers max_workers_per_gpu", "batch_padding"),
    **ignored("sequences are never padded", "pad_token_id", "extract_pred_after_decode"),
    **ignored(
        "the tokenizer is read from tokenizer.json, and a prompt is cut in its middle",
        "tokenizer_kwargs mode num_extra_tokens",
        "drop_middle",
    ),
    **ignored("there is one engine, and one report", "accelerator backend summarizer summarizer_abbr"),
    "peft_kwargs": refused("the adapter is loaded as it was saved, so leave it out", {}),
    "pred_postprocessor": refused("no code is run, so leave it out; text within <think> never counts"),
    "fastchat_template": refused("only vicuna is known, so give a chat_template", False, "vicuna"),
    "use_fastchat_template": refused("give a chat_template", False),
    "tokenizer_only": refused("use --dry-run", False),
}
API_KEYS: dict[str, Foreign] = {
    **ignored("a reply is read whole", "stream_chunk_size", "stream finish_reason_confirm"),
    **ignored("--debug prints each result", switches="verbose rpm_verbose"),
    **ignored("a prompt is sent to an endpoint whole", "max_seq_len tokenizer_path mode"),
    **ignored("--concurrency says how many requests are open", "batch_size"),
    **ignored("reasoning is read from <think> and from reasoning_content", "think_tag"),
    **ignored("prompts are text", "image_format image_min_edge"),
    **ignored("a reply is graded as text", "top_logprobs", "logprobs"),
    **dict.fromkeys(("http_client_cfg", "status_code_mappings"), refused("leave it out", {})),
}
MAKERS_LOADERS = ("InternLM", "LLaMA2AccessoryModel", "Mixtral")
VICUNA = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}A chat between a curious user and an artificial "
    "intelligence assistant. The assistant gives helpful, detailed, and polite answers to the user's questions. "
    "{% endif %}{% for it in messages %}"
    "{{ {'user': 'USER: ', 'assistant': 'ASSISTANT: '}.get(it.role, '') + it.content }}"
    "{{ '</s>' if it.role == 'assistant' else ' ' }}{% endfor %}ASSISTANT:"
)
"""FastChat's vicuna_v1.1, with its system prompt (Apache-2.0)."""


def type_of(entry: Mapping[str, Any]) -> str:
    return str(entry.get("type") or "").rpartition(".")[2]


def _translate(options: Mapping[str, Any], names: Mapping[str, str], table: Mapping[str, Foreign]) -> dict[str, Any]:
    for name in options.keys() & table.keys():
        table[name].judge(name, options[name], ConfigError)
    return {names.get(name, name): value for name, value in options.items() if name not in table}


def engine_options(options: Mapping[str, Any]) -> dict[str, Any]:
    own = _translate(options, _ENGINE_NAMES, ENGINE_KEYS)
    if isinstance(own.get("max_memory"), Mapping):
        notice("transformers' max_memory for each device has no effect: the memory plan uses what is free.")
        del own["max_memory"]
    place = own.pop("device_map", None)
    if isinstance(place, Mapping):
        raise ConfigError(f"device_map={brief(place)} is not supported: use tensor_parallel_size, or device.")
    if place not in (None, "auto", "balanced", "sequential"):
        own.setdefault("device", f"cuda:{place}" if isinstance(place, int) else place)
    return own


def sampling_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """``do_sample`` is passed through."""
    return _translate(options, _SAMPLING_NAMES, SAMPLING_KEYS)
