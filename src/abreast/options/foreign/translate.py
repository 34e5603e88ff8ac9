"""Other tools' engine options that have a counterpart here, under another name or in another place."""

from collections.abc import Mapping
from typing import Any

from abreast.core.errors import ConfigError
from abreast.options.foreign.engine import CONFIG_KEYS, ENGINE_OPTIONS, RENAMED, SPECULATION_KEYS
from abreast.options.kinds import MAPPING

KV_CACHE_DTYPES = {
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_per_token_head", "int8_per_token_head"), "int8"),
    **dict.fromkeys(("float16", "half", "bfloat16"), "auto"),
}
"""vLLM's values of ``kv_cache_dtype``, and ours for each."""
_TASKS = {
    "runner": {"generate": "generate", "pooling": "pooling"},
    "convert": {"embed": "embed", "classify": "rerank"},
}
"""The ``task`` that each of these values stands for."""
_MASTER_PORT = 29501


def translate(options: Mapping[str, Any]) -> dict[str, Any]:
    """Our own options, once the foreign ones among them have been checked or translated."""
    own = {name: value for name, value in options.items() if name not in ENGINE_OPTIONS}
    if isinstance(overrides := own.get("hf_overrides"), Mapping) and "max_model_len" in overrides:
        own["hf_overrides"] = {key: value for key, value in overrides.items() if key != "max_model_len"}
        own["max_model_len"] = own.get("max_model_len") or overrides["max_model_len"]
    for name, value in options.items():
        if name in own or value is None:
            continue
        if name in RENAMED:
            own[RENAMED[name]] = value
        elif name in CONFIG_KEYS:
            overrides = MAPPING.check("hf_overrides", own.get("hf_overrides") or {}, ConfigError)
            own["hf_overrides"] = {**overrides, name: value}
        elif name in SPECULATION_KEYS:
            given = own.get("speculative_config")
            if value and (given is None or given is True or isinstance(given, Mapping)):
                own["speculative_config"] = {
                    SPECULATION_KEYS[name]: value,
                    **(given if isinstance(given, Mapping) else {}),
                }
        elif (name == "worker_use_ray" and value) or (name, value) == ("data_parallel_backend", "ray"):
            own["distributed_executor_backend"] = "ray"
        elif name in ("master_addr", "master_port"):
            address = f"{options.get('master_addr') or '127.0.0.1'}:{options.get('master_port') or _MASTER_PORT}"
            own["dist_init_addr"] = options.get("dist_init_addr") or address
        elif name in _TASKS and isinstance(value, str) and value in _TASKS[name]:
            if own.get("task") in (None, "auto", "pooling"):
                own["task"] = _TASKS[name][value]
        elif (name, value) != ("data_parallel_size_local", own.get("data_parallel_size") or 1):
            ENGINE_OPTIONS[name].judge(name, value, ConfigError)
    return own
