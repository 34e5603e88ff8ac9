"""Other tools' options: accepted with a notice if they cannot change the result, and otherwise refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from abreast.core.errors import AbreastError, ConfigError, brief
from abreast.core.notices import notice
from abreast.options.kinds import MAPPING


@dataclass(frozen=True)
class Foreign:
    why: str
    """Why it has no effect, or why it is refused and what to do."""
    neutral: tuple[Any, ...] = ()
    """Values that, like None, ask for nothing."""
    refused: bool = False
    switch: bool = False
    """Its flag takes no value."""
    flags: tuple[str, ...] = ()
    """Its spellings besides ``--its-name``."""

    def judge(self, name: str, value: Any, error: type[AbreastError]) -> None:
        """Raises if the option would change the result, and gives a notice if it is ignored."""
        if value is None or value in self.neutral or (self.switch and value is False):
            return
        if self.refused:
            shown = name if value is True or name.startswith("-") else f"{name}={brief(value)}"
            raise error(f"{shown} is not supported: {self.why}.")
        notice(f"{name} has no effect: {self.why}.")


def ignored(why: str, values: str = "", switches: str = "") -> dict[str, Foreign]:
    with_values = dict.fromkeys(values.split(), Foreign(why, neutral=(0,)))
    return with_values | dict.fromkeys(switches.split(), Foreign(why, switch=True))


def refused(why: str, *neutral: Any, switch: bool = False) -> Foreign:
    return Foreign(why, neutral, refused=True, switch=switch)


_TASKS = {
    "runner": {"generate": "generate", "pooling": "pooling"},
    "convert": {"embed": "embed", "classify": "rerank"},
}
"""The ``task`` that each of these values stands for."""
KV_CACHE_DTYPES = {
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_per_token_head", "int8_per_token_head"), "int8"),
    **dict.fromkeys(("float16", "half", "bfloat16"), "auto"),
}
"""vLLM's values of ``kv_cache_dtype``, and ours for each."""
_MASTER_PORT = 29501
_CONFIG_KEYS = ("rope_scaling", "rope_theta")
_SPECULATION_KEYS = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
}

ENGINE_OPTIONS: dict[str, Foreign] = {
    **ignored("code from a checkpoint is never run", switches="trust_remote_code"),
    **ignored(
        "nothing goes through torch.compile, and CUDA graphs cover every batch and context",
        "compilation_config max_seq_len_to_capture max_context_len_to_capture cuda_graph_sizes",
    ),
    **ignored("a preempted request is recomputed, never swapped", "swap_space preemption_mode"),
    **ignored(
        "the memory plan chooses the weights that leave the device",
        "offload_backend offload_group_size offload_num_in_group offload_prefetch_step offload_params",
    ),
    **ignored(
        "the scheduler has one mode, with chunked prefill and pages of 16 tokens",
        "block_size num_scheduler_steps num_lookahead_slots prefix_caching_hash_algo "
        "long_prefill_token_threshold max_num_partial_prefills num_gpu_blocks_override",
        "enable_chunked_prefill use_v2_block_manager disable_async_output_proc async_scheduling",
    ),
    **ignored("requests always share the engine, and a lower priority is always served first", "scheduling_policy"),
    **ignored("each backend has one attention kernel", "attention_config attention_backend", "disable_cascade_attn"),
    **{name: Foreign(f"it becomes {key} in speculative_config") for name, key in _SPECULATION_KEYS.items()},
    **ignored(
        "ranks load only their own shares, and only all-gather",
        "max_parallel_loading_workers",
        "disable_custom_all_reduce",
    ),
    "worker_use_ray": Foreign("it becomes distributed_executor_backend='ray'", switch=True),
    **dict.fromkeys(("master_addr", "master_port"), Foreign("the two become dist_init_addr")),
    **ignored("prompts are text only", "mm_processor_kwargs limit_mm_per_prompt allowed_local_media_path"),
    **ignored("grammars are enforced by llguidance", "structured_outputs_config guided_decoding_backend"),
    **ignored("each rank holds its own outputs' share of an adapter", switches="fully_sharded_loras"),
    **ignored("an adapter cannot add tokens", "lora_extra_vocab_size"),
    "lora_dtype": Foreign("adapters follow dtype", ("auto",)),
    **ignored(
        "only `abreast serve` names models, and logs requests and statistics",
        "served_model_name",
        "disable_log_stats disable_log_requests use_tqdm_on_load",
    ),
    **{key: Foreign("it becomes an entry of hf_overrides") for key in _CONFIG_KEYS},
    "tokenizer_mode": refused("the tokenizer is read from tokenizer.json, so leave it out", "auto", "slow", "hf"),
    "quantization_param_path": refused("an int8 KV cache finds its own scales, so leave it out"),
    "config_format": refused("the config is read from config.json, so leave it out", "auto", "hf"),
    "model_impl": refused("each family has one implementation, so leave it out", "auto", "vllm"),
    "runner": refused("use generate or pooling, or leave it out", "auto"),
    "convert": refused("use embed or classify, or leave it out", "auto", "none"),
    **dict.fromkeys(
        ("pooler_config", "override_pooler_config"),
        refused("pooling is read from the model's 1_Pooling/config.json", {}),
    ),
    "logits_processors": refused("use logit_bias, allowed_token_ids or bad_words in SamplingParams", [], ()),
    "logprobs_mode": refused("logprobs are always taken before penalties and temperature", "raw_logprobs"),
    "disable_sliding_window": refused("change the window through hf_overrides", switch=True),
}

_NO_BEAMS = "call beam_search with BeamSearchParams"

SAMPLING_OPTIONS: dict[str, Foreign] = {
    "best_of": refused("ask for n choices with logprobs=0, and rank them by cumulative_logprob"),
    "use_beam_search": refused(_NO_BEAMS, switch=True),
    "length_penalty": refused(_NO_BEAMS, 1),
    "early_stopping": refused(_NO_BEAMS, switch=True),
    "logits_processors": ENGINE_OPTIONS["logits_processors"],
    "extra_args": refused("no plug-in would read it, so leave it out", {}),
}

BENCH_OPTIONS: dict[str, Foreign] = {
    **ignored("there is one engine loop", switches="async_engine disable_frontend_multiprocessing"),
    **ignored("no profiler is built in; run the command under py-spy", "profile_result_dir", "profile"),
    **dict.fromkeys(("hf_subset", "hf_split"), refused("use random prompts or a ShareGPT file")),
}

SERVE_BENCH_OPTIONS: dict[str, Foreign] = {
    **{name: BENCH_OPTIONS[name] for name in ("profile", "hf_subset", "hf_split")},
    **{name: ENGINE_OPTIONS[name] for name in ("trust_remote_code", "tokenizer_mode")},
    **ignored("the server names its requests", "request_id_prefix"),
    **dict.fromkeys(
        ("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps"), refused("run it once for each --request-rate")
    ),
    "lora_modules": refused("name the adapter with --model"),
}

_NO_LAUNCHER = "run this command inside the job, with tensor_parallel_size for its GPUs"

EVAL_OPTIONS: dict[str, Foreign] = {
    "mode": Foreign("a run does what is left to do, and then reports", neutral=("all",), flags=("-m",)),
    **ignored("every item, group and overall score is reported", "summarizer", "dump_eval_details dump_extract_rate"),
    **ignored("a file's columns tell its type", "custom_dataset_data_type"),
    **dict.fromkeys(("slurm", "dlc"), refused(_NO_LAUNCHER, switch=True)),
    "custom_dataset_meta_path": refused("put the prompt into a .toml definition, and give that to --datasets"),
}


def translate(options: Mapping[str, Any]) -> dict[str, Any]:
    """Our own options, once the foreign ones among them have been checked or translated."""
    own = {name: value for name, value in options.items() if name not in ENGINE_OPTIONS}
    for name, value in options.items():
        if name in _CONFIG_KEYS and value is not None:
            overrides = MAPPING.check("hf_overrides", own.get("hf_overrides") or {}, ConfigError)
            own["hf_overrides"] = {**overrides, name: value}
        elif name in _SPECULATION_KEYS:
            given = own.get("speculative_config")
            if value and (given is None or given is True or isinstance(given, Mapping)):
                own["speculative_config"] = {
                    _SPECULATION_KEYS[name]: value,
                    **(given if isinstance(given, Mapping) else {}),
                }
        elif name == "worker_use_ray" and value:
            own["distributed_executor_backend"] = "ray"
        elif name in ("master_addr", "master_port") and value is not None:
            address = f"{options.get('master_addr') or '127.0.0.1'}:{options.get('master_port') or _MASTER_PORT}"
            own["dist_init_addr"] = options.get("dist_init_addr") or address
        elif name in _TASKS and isinstance(value, str) and value in _TASKS[name]:
            if own.get("task") in (None, "auto", "pooling"):
                own["task"] = _TASKS[name][value]
        elif name in ENGINE_OPTIONS:
            ENGINE_OPTIONS[name].judge(name, value, ConfigError)
    return own
