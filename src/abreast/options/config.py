"""The engine's options, each defined once. Keywords, flags and the reference page all come from here."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from abreast.core.errors import ConfigError, UnknownOptionError
from abreast.core.notices import notice
from abreast.options import kinds
from abreast.options.foreign import ENGINE_OPTIONS
from abreast.options.foreign.translate import KV_CACHE_DTYPES, translate
from abreast.options.kinds import ADDRESS, INTEGER, MAPPING, PATH, SIZE, SWITCH, TEXT, Kind, choice, option, real, whole
from abreast.options.lora_modules import LORA_MODULES, LoraModule
from abreast.options.speculation import SPECULATION, speculation

_DTYPE = choice("auto", "float16", "bfloat16", "float32", half="float16", float="float32")
_QUANTIZATION = choice(
    *("int8", "int4", "awq", "gptq", "compressed-tensors", "fp8", "mxfp4", "gguf"),
    **{"absmax": "int8", "autoint8": "int8", "autoint4": "int4"},  # ZhiLight's names
    **{"awq_marlin": "awq", "gptq_marlin": "gptq", "compressed_tensors": "compressed-tensors"},  # vLLM's
)
_LOAD_FORMAT = choice("auto", "safetensors", "gguf", "dummy")
_DEVICE = Kind("a device such as cpu, cuda or cuda:1", lambda value: str(value).lower())
_TOKEN = Kind("a token, True or False", lambda value: value if isinstance(value, bool) else TEXT.convert(value))
_COUNTS = Kind(
    "a count of layers for each stage, such as 12,18",
    lambda it: tuple(map(whole(1).convert, map(int, it.split(",")) if isinstance(it, str) else it)) or None,
)


@dataclass(frozen=True)
class EngineConfig:
    model: str = option(
        dataclasses.MISSING,
        PATH,
        "A Hugging Face Hub id, a short name such as llama2, a folder, a GGUF file or an Ollama name.",
    )
    tokenizer: str | None = option(None, PATH, "Where the tokenizer is, if not with the model.")
    revision: str | None = option(None, TEXT, "The model's branch, tag or commit on the Hub.")
    tokenizer_revision: str | None = option(None, TEXT, "The tokenizer's branch, tag or commit on the Hub.")
    download_dir: str | None = option(None, PATH, "The folder for downloads, in place of the Hub's own cache.")
    hf_token: str | bool | None = option(
        None, _TOKEN, "The token for a gated model, in place of HF_TOKEN.", secret=True
    )
    hf_overrides: Mapping[str, Any] | None = option(None, MAPPING, "Values that replace those of config.json.")
    chat_template: str | None = option(None, PATH, "A Jinja chat template, or its file, in place of the model's.")
    skip_tokenizer_init: bool = option(False, SWITCH, "Load no tokenizer: token ids in, token ids out.")
    task: str = option(
        "auto",
        choice("auto", "generate", "embed", "rerank", "pooling", embedding="embed", score="rerank"),
        "What the model is for. auto reads that from its files, and pooling does too but rules out generate.",
    )
    load_format: str = option(
        "auto",
        _LOAD_FORMAT,
        "dummy makes random weights, and reads none. gguf prefers GGUF files, and safetensors refuses them.",
    )
    quantization: str | None = option(
        None,
        _QUANTIZATION,
        "int8 or int4 quantizes a 16-bit checkpoint as it loads. A quantized one is detected.",
        "-q",
    )
    generation_config: str = option(
        "auto", choice("auto", "vllm"), "auto takes sampling defaults from the model; vllm leaves them neutral."
    )
    override_generation_config: Mapping[str, Any] | None = option(
        None, MAPPING, "Values that replace those of generation_config.json."
    )

    lora_path: str | None = option(
        None,
        PATH,
        "A LoRA adapter's folder or Hub id, for every request that names no other. The model may be one too.",
    )
    enable_lora: bool = option(False, SWITCH, "Keep room for LoRA adapters, so that each request may choose its own.")
    lora_modules: tuple[LoraModule, ...] | None = option(
        None, LORA_MODULES, "Adapters to serve or evaluate beside the model, each as name=path. It implies enable_lora."
    )
    max_loras: int | None = option(
        None, whole(1, 1024), "The most adapters in one step. The default is the number of lora_modules, from 4 to 16."
    )
    max_lora_rank: int | None = option(
        None, whole(1, 1024), "The highest rank of an adapter. The default is 16, or the highest named at the start."
    )
    max_cpu_loras: int | None = option(
        None, whole(1), "The adapters that stay in host memory; others are read again. The default is max_loras."
    )

    backend: str = option("auto", choice("auto", "cpu", "torch"), "auto is cpu on a CPU, and torch on other devices.")
    device: str = option("auto", _DEVICE, "cpu, or a torch device such as cuda:1. auto takes a GPU if torch sees one.")
    dtype: str = option(
        "auto",
        _DTYPE,
        "auto is 16-bit on a GPU, fixed point where the cpu backend is faster for it, and otherwise float32.",
    )
    deterministic: bool = option(
        False, SWITCH, "On a GPU, give bit-identical results in any batch and rank count, as the cpu backend does."
    )
    enforce_eager: bool = option(False, SWITCH, "On a GPU, do not replay steps as CUDA graphs.")
    tuned_kernels: bool = option(
        True, SWITCH, "Off runs plain torch ops on a GPU, or portable code on a CPU: slower, and rounds differently."
    )
    max_tuning_seconds: float = option(
        60.0,
        real(0, 1e6),
        "On a GPU, how long a start may spend on timing kernels that it has not timed before. 0 runs the default ones.",
    )
    num_threads: int | None = option(
        None,
        whole(1, 1024),
        "CPU threads of each rank. The default shares out the cores that affinity and the cgroup allow.",
    )
    seed: int | None = option(None, INTEGER, "Seeds the requests that have no seed of their own.")

    max_model_len: int | None = option(
        None,
        kinds.tokens(2, auto=True),
        "The most tokens in a prompt and its reply. 32k is 32000, and 32K is 32768. The default, auto or -1, is the "
        "model's limit, or what fits.",
    )
    max_num_seqs: int = option(256, whole(1), "The most sequences that run at once.")
    max_num_batched_tokens: int | None = option(
        None, kinds.tokens(1), "The most tokens in one step. The default is 512 on a CPU, 2048 on a GPU, or what fits."
    )
    enable_prefix_caching: bool = option(True, SWITCH, "Reuse the KV cache of prompts that share a prefix.")
    prefix_cache_disk_bytes: int | None = option(
        None, SIZE, "Keep long prompts' KV cache on disk too, up to this size, so that it outlasts a restart."
    )
    speculative_config: bool | Mapping[str, Any] | None = option(
        None,
        SPECULATION,
        "Speculative decoding. Drafts from n-grams are on for the cpu backend; False turns them off. A dict may name a "
        "draft model, with its quantization, revision, load_format and max_model_len, and may hold method, "
        "num_speculative_tokens, prompt_lookup_min and prompt_lookup_max.",
        "-sc",
    )
    max_logprobs: int = option(-1, whole(-1), "The most logprobs that a request may ask for a token. -1 is no limit.")

    gpu_memory_utilization: float = option(
        0.9, real(0, 1, above=True), "A limit, as a share of the device's memory, which is RAM on a CPU."
    )
    max_memory: int | None = option(None, SIZE, "A limit on the peak resident memory of one rank's process.")
    cpu_offload_gb: float = option(
        0.0,
        real(0, 1e6),
        "On a GPU, keep at least this many GiB of each rank's weights in host memory. More go there if needed.",
    )
    kv_cache_dtype: str = option(
        "auto",
        choice("auto", "int8", "float32", **KV_CACHE_DTYPES),
        "auto is float16 on the cpu backend, and otherwise dtype. int8 halves the KV cache, and fp8 stands for it.",
    )
    kv_cache_memory_bytes: int | None = option(
        None, SIZE, "The size of a rank's KV cache, with any recurrent state. The default is planned."
    )

    tensor_parallel_size: int = option(
        1, whole(1), "Split the model over this many ranks, at most its query heads.", "-tp"
    )
    pipeline_parallel_size: int = option(
        1, whole(1), "Split the layers into this many stages, each with tensor_parallel_size ranks.", "-pp"
    )
    pipeline_layers: tuple[int, ...] | None = option(
        None, _COUNTS, "The layers of each stage, such as 12,18. The default gives the stages about equal work."
    )
    data_parallel_size: int = option(
        1, whole(1), "Run this many replicas of the model, each with its own stages and ranks.", "-dp"
    )
    distributed_executor_backend: str = option(
        "mp", choice("mp", "ray", uni="mp"), "mp starts the ranks itself; ray places them on a Ray cluster."
    )
    nnodes: int = option(1, whole(1), "Without Ray, how many hosts share the ranks. Each runs the same command.")
    node_rank: int = option(0, whole(0), "Which of those hosts this is. Node 0 takes the prompts.")
    dist_init_addr: str | None = option(None, ADDRESS, "The host:port of node 0, at which the other nodes join.")
    tp_compress: str = option(
        "none", choice("none", "int8"), "int8 sends under a third of the bytes between ranks, and changes the results."
    )
    distributed_timeout_seconds: float = option(
        60.0,
        real(1, 86400),
        "How long ranks may take to join, or go without progress. A rank that sends no heartbeat gets a quarter of it.",
    )

    def __post_init__(self) -> None:
        kinds.check_options(self, ConfigError)
        if self.lora_modules:
            object.__setattr__(self, "enable_lora", True)
        if self.max_cpu_loras and self.max_loras and self.max_cpu_loras < self.max_loras:
            raise ConfigError(
                f"max_cpu_loras is {self.max_cpu_loras}, and must be at least max_loras, {self.max_loras}. Raise it."
            )
        if self.pipeline_layers and self.pipeline_parallel_size == 1:
            object.__setattr__(self, "pipeline_parallel_size", len(self.pipeline_layers))
        self._check_stages(self.pipeline_parallel_size)
        if self.node_rank >= self.nnodes:
            raise ConfigError(
                f"node_rank is {self.node_rank}, and nnodes is {self.nnodes}. Hosts count from 0 to nnodes - 1."
            )
        if self.nnodes > 1 and self.distributed_executor_backend == "ray":
            raise ConfigError("Ray finds the hosts itself. Leave out nnodes, or distributed_executor_backend.")
        if self.nnodes > 1 and self.data_parallel_size > 1:
            raise ConfigError(
                "With nnodes the hosts hold one replica. For replicas on several hosts, use "
                "distributed_executor_backend='ray' in its place; or leave out data_parallel_size."
            )
        if self.nnodes > 1 and self.dist_init_addr is None:
            raise ConfigError(
                f"nnodes is {self.nnodes}. Several hosts need dist_init_addr: the address of node 0 and a free port "
                "on it."
            )
        if self.nnodes > self.world_size:
            raise ConfigError(
                f"{self.nnodes} hosts need at least as many ranks, and tensor_parallel_size times "
                f"pipeline_parallel_size is {self.world_size}. That counts the ranks of all hosts. Raise either."
            )
        if self.prefix_cache_disk_bytes and (name := self.spread_by):
            raise ConfigError(
                f"The prefix cache on disk works only in one process. Leave out {name}, or prefix_cache_disk_bytes."
            )
        if self.prefix_cache_disk_bytes and not self.enable_prefix_caching:
            raise ConfigError("prefix_cache_disk_bytes needs enable_prefix_caching. Leave out one of the two.")

    def _check_stages(self, stages: int) -> None:
        if self.pipeline_layers and len(self.pipeline_layers) != stages:
            raise ConfigError(
                f"pipeline_layers is {list(self.pipeline_layers)}, and pipeline_parallel_size is {stages}. "
                "Give one count for each stage."
            )

    @property
    def spread_by(self) -> str | None:
        """The first option that takes the model out of the caller's process."""
        on_ray = ["distributed_executor_backend"] if self.distributed_executor_backend == "ray" else []
        return next(iter((*self.parallel_sizes, *on_ray)), None)

    @property
    def world_size(self) -> int:
        """The ranks of one replica, in all its stages."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def parallel_sizes(self) -> dict[str, int]:
        """The options that ask for more than one rank, for messages."""
        names = "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"
        return {name: size for name in names if (size := getattr(self, name)) > 1}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "EngineConfig":
        """Takes our options, and those of other tools as far as they can be honoured."""
        check_names(options)
        config = cls(**translate(options))
        config._check_stages(options.get("pipeline_parallel_size") or config.pipeline_parallel_size)
        asked = str(options.get("kv_cache_dtype")).lower().removeprefix("torch.")
        if KV_CACHE_DTYPES.get(asked) == "auto":
            notice("kv_cache_dtype has no effect: the cpu backend's KV cache is float16, and torch's follows dtype.")
        elif asked.startswith("fp8"):
            notice(f"kv_cache_dtype={asked!r} runs as 'int8', which is as small and needs no calibration.")
        if config.tp_compress != "none" and config.tensor_parallel_size == 1:
            notice("tp_compress has no effect: there is only one rank.")
        if config.spread_by and speculation(config.speculative_config).model:
            notice(f"a draft model has no effect with {config.spread_by}, so drafts come from n-grams.")
        if config.dist_init_addr and config.nnodes == 1:
            notice("dist_init_addr has no effect: nnodes is 1.")
        for name in () if config.enable_lora else ("max_loras", "max_lora_rank", "max_cpu_loras"):
            if getattr(config, name) and not (name == "max_lora_rank" and config.lora_path):
                notice(f"{name} has no effect without enable_lora.")
        return config


def check_names(names: Iterable[str]) -> None:
    own = [field.name for field in dataclasses.fields(EngineConfig)]
    for name in names:
        if name not in own and name not in ENGINE_OPTIONS:
            raise UnknownOptionError.among(name, own, "an engine option")
