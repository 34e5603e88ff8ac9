"""Flags of vLLM's benchmarks and of OpenCompass that ``abreast bench`` and ``abreast eval`` have no option for."""

from abreast.options.foreign.engine import ENGINE_OPTIONS
from abreast.options.foreign.entry import Foreign, all_refused, ignored, refused

_NO_PROFILER = "no profiler is built in; run the command under py-spy"
_OTHER_DATASETS = "use random prompts or a ShareGPT file"

_BOTH_BENCHES = {
    **ignored(_NO_PROFILER, switches="profile"),
    **ignored("a conversation in a file is used at most once", switches="no_oversample"),
    **all_refused(
        _OTHER_DATASETS,
        "hf_subset hf_split hf_name custom_output_len asr_min_audio_len_sec asr_max_audio_len_sec "
        "random_mm_base_items_per_request random_mm_num_mm_items_range_ratio random_mm_limit_mm_per_prompt "
        "random_mm_bucket_config random_mm_video_encode_fps",
        "enable_multimodal_chat no_reranker",
    ),
    "random_batch_size": refused("only generation is timed, so leave it out", 1),
    **ignored("all requests of a run use the same model or adapter", "lora_assignment"),
}

BENCH_OPTIONS: dict[str, Foreign] = {
    **_BOTH_BENCHES,
    **ignored(_NO_PROFILER, "profile_result_dir"),
    **ignored(
        "there is one engine loop, which gets all prompts in one call",
        switches="async_engine disable_frontend_multiprocessing prequeue_requests",
    ),
    **all_refused("use `abreast bench latency`, which has --num-iters-warmup", "num_warmups"),
    **all_refused("transformers is timed as it is, so leave it out", switches="hf_enable_torch_compile"),
}

SERVE_BENCH_OPTIONS: dict[str, Foreign] = {
    **_BOTH_BENCHES,
    **{name: ENGINE_OPTIONS[name] for name in ("trust_remote_code", "tokenizer_mode")},
    **ignored("the server names its requests", "request_id_prefix"),
    **ignored("a tokenizer is loaded only for a ShareGPT file", switches="skip_tokenizer_init"),
    **ignored("prompts are sent as plain text, or as a chat for the server to format", switches="skip_chat_template"),
    **ignored("a ShareGPT file is read whole", switches="no_stream"),
    **ignored(
        "there are no plots; --save-detailed writes each request's times",
        "timeline_itl_thresholds",
        "plot_timeline plot_dataset_stats",
    ),
    **all_refused(
        _OTHER_DATASETS,
        "hf_output_len spec_bench_output_len spec_bench_category speed_bench_dataset_subset speed_bench_output_len "
        "speed_bench_category blazedit_min_distance blazedit_max_distance bfcl_categories "
        "timed_trace_chunk_hash_size timed_trace_sec_multiplier timed_trace_label_timestamp "
        "timed_trace_label_input_length timed_trace_label_output_length timed_trace_label_hash_ids",
        "custom_ensure_client_side_data self_timed",
    ),
    **all_refused(
        "use --random-prefix-len, or `abreast bench throughput`",
        "prefix_repetition_prefix_len prefix_repetition_suffix_len prefix_repetition_num_prefixes "
        "prefix_repetition_output_len",
    ),
    **all_refused("the order follows --seed, and is the same in each run", switches="disable_shuffle"),
    **all_refused("run it once for each --request-rate", "ramp_up_strategy ramp_up_start_rps ramp_up_end_rps"),
    **all_refused("run a second `abreast bench serve` with --output-len 1 beside it", "probe_request_rate"),
    **all_refused("send it in --extra-body", "chat_template_kwargs"),
    **all_refused("name the server's certificate in SSL_CERT_FILE", switches="insecure"),
    **all_refused("name the adapter with --model", lists="lora_modules"),
}

_NO_LAUNCHER = "run this command inside the job, with tensor_parallel_size for its GPUs"

EVAL_OPTIONS: dict[str, Foreign] = {
    "mode": Foreign("a run does what is left to do, and then reports", neutral=("all",), flags=("-m",)),
    **ignored("every item, group and overall score is reported", "summarizer", "dump_eval_details dump_extract_rate"),
    **ignored("a file's columns tell its type", "custom_dataset_data_type"),
    **all_refused(_NO_LAUNCHER, switches="slurm dlc"),
    "custom_dataset_meta_path": refused("put the prompt into a .toml definition, and give that to --datasets"),
}
