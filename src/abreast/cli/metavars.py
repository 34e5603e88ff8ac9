"""The word that stands for each option's value in the help. Completion and ``--config`` go by it too."""

from abreast.options.kinds import MAPPING, SIZE, Kind

JSON, LIST = "JSON", "LIST"
_NAMES = {
    "MODEL": "model tokenizer",
    "ADAPTER": "lora_path",
    "NAME=PATH": "lora_modules",
    "REVISION": "revision tokenizer_revision",
    "DIR": "download_dir",
    "FILE": "chat_template ssl_certfile ssl_keyfile ssl_ca_certs",
    "PATH": "uds",
    "HOST:PORT": "dist_init_addr",
    "MODULE.NAME": "middleware",
    "TEXT": "stop",
    "ID": "stop_token_ids",
    "N": "max_model_len max_num_batched_tokens",
    "SHARE": "gpu_memory_utilization",
    "GIB": "cpu_offload_gb",
    "SECONDS": "max_tuning_seconds distributed_timeout_seconds drain_seconds",
    JSON: "speculative_config logit_bias",
    LIST: "pipeline_layers allowed_origins allowed_methods allowed_headers",
}
_BY_NAME = {name: metavar for metavar, names in _NAMES.items() for name in names.split()}
_BY_READER: dict[object, str] = {int: "N", float: "NUMBER", MAPPING.from_text: JSON}


def metavar_of(name: str, kind: Kind) -> str:
    """Where neither the table nor the kind tells, it is the name's last word, as KEY for api_key."""
    if kind.choices:
        return "{" + ",".join(kind.choices) + "}"
    by_kind = "SIZE" if kind is SIZE else _BY_READER.get(kind.from_text)
    return _BY_NAME.get(name) or by_kind or name.rpartition("_")[2].upper()
