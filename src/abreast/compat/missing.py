"""vLLM's modules, names and methods that are not here, and what to use in place of each."""

from abreast.compat.imports import MODULES
from abreast.core.errors import AbreastError


def _table(ways: dict[str, str]) -> dict[str, str]:
    return {name: way for names, way in ways.items() for name in names.split()}


_CLASSIFY = "There are no classifiers or reward models. Use embed for embeddings, and score or rerank with a reranker."
_CLOSE = "Call close() on the LLM, which stops its ranks and frees its memory."
_INTERNAL = "It is internal to vLLM. docs/moving.md lists the modules and names that are here."

_IMPORTS = _table(
    {
        "config": "Give each setting as a keyword of LLM, and a config as a dict: speculative_config={...}.",
        "envs": "Settings are keywords of LLM, and not VLLM_ variables. docs/options.md lists them.",
        "logger": "Use logging.getLogger. Abreast's own logger is called 'abreast'.",
        "platforms": "Run `abreast doctor` to see the devices, or ask torch.",
        "tokenizers transformers_utils": "Use LLM.get_tokenizer(), or transformers' AutoTokenizer.",
        "assets multimodal inputs.EmbedsPrompt": "A prompt is text or token ids. There are no multimodal models.",
        "benchmarks": "Run `abreast bench`.",
        "exceptions": "Catch abreast.AbreastError.",
        "version": "Use abreast.__version__.",
        "ModelRegistry model_executor plugins": "There are no plug-ins. docs/models.md lists the supported models.",
        "initialize_ray_cluster ray": "Give distributed_executor_backend='ray' to LLM.",
        "reasoning tool_parsers": "LLM.chat splits reasoning and tool calls into each output's message.",
        "ClassificationOutput ClassificationRequestOutput PoolingOutput outputs.ClassificationOutput "
        "outputs.ClassificationRequestOutput outputs.PoolingOutput": _CLASSIFY,
        "distributed.cleanup_dist_env_and_memory distributed.destroy_model_parallel "
        "distributed.destroy_distributed_environment distributed.parallel_state": _CLOSE,
        "v1.metrics.loggers v1.metrics.reader.get_metrics_snapshot engine.metrics engine.metrics_types": (
            "Call get_metrics() on the LLM or engine."
        ),
        "attention compilation device_allocator executor forward_context renderers tasks usage worker "
        "engine.protocol engine.multiprocessing distributed.kv_transfer": _INTERNAL,
    }
)
_SERVER = "The server cannot be embedded. Run `abreast serve`, with --middleware for code of your own."

_METHODS = _table(
    {
        "classify reward encode": _CLASSIFY,
        "sleep wake_up is_sleeping release_kv_cache_memory checkpoint_prepare checkpoint_restore checkpoint_state": (
            "There is no sleep mode. close() frees the memory; make a new one when it is needed again."
        ),
        "enqueue enqueue_chat wait_for_completion add_request": (
            "Give generate all the prompts, or call it from several threads or tasks; or use LLMEngine.add_request."
        ),
        "llm_engine engine engine_core vllm_config get_model_config get_world_size from_vllm_config": (
            "Its own methods do the work, model_config has max_model_len, and from_engine_args makes one."
        ),
        "add_lora remove_lora list_loras pin_lora": "Give lora_request with a prompt, which loads the adapter.",
        "start_profile stop_profile is_tracing_enabled": "No profiler is built in. Run the program under py-spy.",
        "collective_rpc apply_model get_model_inspection": "The model is no torch module. Use transformers for that.",
        "init_weight_transfer_engine shutdown_weight_transfer_engine start_weight_update start_draft_weight_update "
        "update_weights finish_weight_update update_weight_version get_weight_version set_weight_version "
        "compute_weight_checksums": "Weights cannot be replaced in place. Load the new checkpoint, or an adapter.",
        "pause_generation resume_generation is_paused wait_for_requests_to_drain": (
            "There is no pause. Hold back new requests yourself, or abort those that are open."
        ),
        "reset_mm_cache reset_encoder_cache": "There are no multimodal models, so leave out the call.",
        "do_log_stats do_log_stats_with_interval get_num_queued_tokens get_num_unfinished_requests": (
            "Read get_metrics()."
        ),
        "is_running is_stopped errored dead_error check_health_generate get_status": "Use AsyncLLM.check_health().",
        "hf_config hf_text_config dtype get_vocab_size get_hidden_size": (
            "model_config has only model and max_model_len. Read the rest with transformers' AutoConfig."
        ),
        "get_supported_tasks": "A model has one task. `abreast doctor MODEL` shows it.",
        "create_engine_config create_model_config": "Give these arguments to from_engine_args, which checks them.",
    }
)


class MissingImport(AbreastError, ModuleNotFoundError):
    """It has no ``name``, or ``from a import b`` would replace it with an error of its own."""


class MissingAttribute(AbreastError, AttributeError):
    pass


def _way(module: str) -> str | None:
    path = module.removeprefix("abreast.")
    parent, _, name = path.rpartition(".")
    if path in _IMPORTS or parent not in MODULES or name.startswith("__"):
        return _IMPORTS.get(path)
    return _SERVER if parent.startswith("entrypoints.openai") else _INTERNAL


def check_import(module: str) -> None:
    if way := _way(module):
        raise MissingImport(f"There is no {module}. {way}")


def attribute_error(owner: str, name: str, module: str | None = None) -> AttributeError:
    """``module`` is the attribute's full name, if its owner is a module."""
    way, problem = _way(module) if module else _METHODS.get(name), f"{owner} has no attribute {name!r}"
    return MissingAttribute(f"{problem}. {way}") if way else AttributeError(problem)
