"""vLLM's engine options that are none of ours: keywords of ``LLM``, and flags of each command that loads a model."""

from abreast.options.foreign.entry import Foreign, all_refused, ignored, refused, with_short_flags

RENAMED = {"device_memory_utilization": "gpu_memory_utilization"}
CONFIG_KEYS = ("rope_scaling", "rope_theta")
SPECULATION_KEYS = {
    "speculative_model": "model",
    "spec_model": "model",
    "spec_method": "method",
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
}

_TRANSLATED = {
    **{name: Foreign(f"it becomes {own}") for name, own in RENAMED.items()},
    **{name: Foreign("it becomes an entry of hf_overrides") for name in CONFIG_KEYS},
    **{name: Foreign(f"it becomes {key} in speculative_config") for name, key in SPECULATION_KEYS.items()},
    **dict.fromkeys(("master_addr", "master_port"), Foreign("the two become dist_init_addr")),
    "worker_use_ray": Foreign("it becomes distributed_executor_backend='ray'", switch=True),
    "data_parallel_backend": Foreign("replicas follow distributed_executor_backend, which ray sets", ("mp",)),
    "runner": refused("use generate or pooling, or leave it out", "auto"),
    "convert": refused("use embed or classify, or leave it out", "auto", "none"),
}

_NO_PLUGINS = "there are no plug-ins, so leave it out"
_LOADING = {
    **ignored("code from a checkpoint is never run", "code_revision", "trust_remote_code"),
    **ignored(
        "there is one loader, which fetches only the files that it needs",
        "safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size "
        "model_loader_extra_config pt_load_map_location model_share_config",
        "shuffle_safetensors_files release_weight_page_cache allow_deprecated_quantization",
        "ignore_patterns",
    ),
    "tokenizer_mode": refused("the tokenizer is read from tokenizer.json, so leave it out", "auto", "slow", "hf"),
    "config_format": refused("the config is read from config.json, so leave it out", "auto", "hf"),
    **all_refused("change the model's config.json through hf_overrides", "hf_config_path"),
    **all_refused("give the weights' folder or Hub id as the model", "model_weights"),
    **all_refused("give the template as chat_template", "chat_template_config"),
    "model_impl": refused("each family has one implementation, so leave it out", "auto", "vllm"),
    **all_refused("use quantization, with int8 or int4", "quantization_config"),
    **all_refused("pooling is read from the model's 1_Pooling/config.json", "pooler_config override_pooler_config"),
    **all_refused("change the window through hf_overrides", switches="disable_sliding_window"),
    **all_refused(
        _NO_PLUGINS,
        "model_class_overrides scheduler_cls worker_extension_cls io_processor_plugin reasoning_parser_plugin "
        "additional_config",
    ),
    "worker_cls": refused(_NO_PLUGINS, "auto"),
    **all_refused("no supported model needs it, so leave it out", "diffusion_config engram_config"),
}

_KERNELS = {
    **ignored(
        "nothing goes through torch.compile, and CUDA graphs cover every batch and context",
        "compilation_config optimization_level performance_mode max_seq_len_to_capture max_context_len_to_capture "
        "max_cudagraph_capture_size",
        lists="cuda_graph_sizes cudagraph_capture_sizes",
    ),
    **ignored("each backend has one attention kernel", "attention_config attention_backend", "disable_cascade_attn"),
    **ignored(
        "each backend has its own kernels, and chooses among them itself",
        "kernel_config ir_op_priority moe_backend linear_backend sparse_indexer_topk_backend mamba_config "
        "mamba_backend mamba_prefill_backend mamba_ssu_algorithm replayssm_buffer_len gdn_prefill_backend "
        "kda_prefill_backend kda_decode_backend lora_split_k_reduction",
        "enable_flashinfer_autotune monokernel use_replayssm specialize_active_lora use_fp64_gumbel",
    ),
}

_MEMORY = {
    **ignored("a preempted request is recomputed, never swapped", "swap_space preemption_mode"),
    **ignored(
        "the memory plan chooses the weights that leave the device",
        "offload_backend offload_group_size offload_num_in_group offload_prefetch_step",
        lists="offload_params cpu_offload_params",
    ),
    **ignored(
        "the memory plan lays out the KV cache and the recurrent state; kv_cache_memory_bytes sets their size",
        "mamba_block_size prefix_match_unit prefix_cache_retention_interval",
        "disable_hybrid_kv_cache_manager enable_extensible_kv_cache enable_mamba_shared_prefix_checkpoint "
        "kv_sharing_fast_prefill enable_cumem_allocator",
        on="swa_bounded_replay",
    ),
    **ignored(
        "to keep prompts' KV cache outside memory, use prefix_cache_disk_bytes",
        "kv_offloading_size kv_offloading_backend",
    ),
    **ignored(
        "there is no sleep mode; to free the memory, call close() or stop the server",
        "sleep_mode_backend",
        "enable_sleep_mode sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup",
        "sleep_preserve_parameter_names",
    ),
    **all_refused("an int8 KV cache finds its own scales, so leave it out", "quantization_param_path"),
    **ignored("an int8 KV cache finds its own scales", switches="calculate_kv_scales"),
    **all_refused("kv_cache_dtype applies to all layers, so leave it out", lists="kv_cache_dtype_skip_layers"),
    **dict.fromkeys(
        ("mamba_cache_dtype", "mamba_ssm_cache_dtype"),
        refused("recurrent state is float32, so leave it out", "auto", "float32"),
    ),
    **ignored(
        "recurrent state is float32, and is not rounded",
        "mamba_cache_philox_rounds",
        "enable_mamba_cache_stochastic_rounding",
    ),
}

_SCHEDULING = {
    **ignored(
        "the scheduler has one mode, with chunked prefill and pages of 16 tokens",
        "block_size num_scheduler_steps num_lookahead_slots prefix_caching_hash_algo long_prefill_token_threshold "
        "max_num_partial_prefills max_long_partial_prefills num_gpu_blocks_override async_scheduling_depth "
        "pp_microbatch_min_tokens prefill_schedule_interval prefill_hold_ttft_weight prefill_hold_max_wait "
        "cache_aware_admission_window cache_aware_admission_threshold watermark",
        "use_v2_block_manager disable_async_output_proc long_prefill_token_threshold_adaptive enable_prefill_hold",
        on="enable_chunked_prefill async_scheduling scheduler_reserve_full_isl",
    ),
    **ignored("requests always share the engine, and a lower priority is always served first", "scheduling_policy"),
    **ignored("max_num_seqs and max_num_batched_tokens limit a step", "max_num_active_seqs max_num_scheduled_tokens"),
    **ignored("the server's queue is limited by --max-queued-sequences", "max_num_queued_reqs max_num_queued_tokens"),
    **ignored("a stream gets all that is new whenever it reads", "stream_interval"),
    **ignored("--drain-seconds is how long the server's open requests may go on", "shutdown_timeout"),
}

_ALL_REPLICAS = (
    "one process starts all data_parallel_size replicas; for several hosts use distributed_executor_backend='ray', "
    "or a server on each host behind a load balancer"
)
_PARALLELISM = {
    **ignored(
        "ranks load only their own shares, and only all-gather",
        "max_parallel_loading_workers",
        "disable_custom_all_reduce enable_batch_sharded_sampling enable_hc_sp",
    ),
    **ignored(
        "tensor_parallel_size splits the experts too",
        "all2all_backend all2all_timeout_seconds eplb_config expert_placement_strategy dbo_schedule ubatch_size "
        "dbo_decode_token_threshold dbo_prefill_token_threshold",
        "enable_expert_parallel enable_ep_weight_filter enable_eplb enable_dbo",
    ),
    **ignored(
        "ranks split the heads and the layers, and never a sequence",
        "decode_context_parallel_size prefill_context_parallel_size dcp_comm_backend dcp_kv_cache_interleave_size "
        "cp_kv_cache_interleave_size",
        "dcp_q_replicate",
    ),
    **ignored(
        "replicas step on their own, and need no coordinator",
        "data_parallel_address data_parallel_rpc_port data_parallel_coordinator_startup_timeout_seconds "
        "dp_sync_interval",
        "disable_nccl_for_dp_synchronization",
    ),
    **dict.fromkeys(("data_parallel_rank", "data_parallel_size_local"), refused(_ALL_REPLICAS)),
    **all_refused(
        _ALL_REPLICAS,
        "data_parallel_start_rank elastic_ep_max_dp_size",
        "data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb enable_elastic_ep",
    ),
    **ignored(
        "ranks that fail or stall are always restarted, and distributed_timeout_seconds sets the deadlines",
        "cpu_distributed_timeout_seconds fault_tolerance_config watchdog_config",
        "enable_fault_tolerance",
    ),
    **ignored(
        "to choose the cores, run it under numactl or taskset",
        switches="numa_bind",
        lists="numa_bind_nodes numa_bind_cpus",
    ),
    "device_ids": refused("choose the GPUs with CUDA_VISIBLE_DEVICES, or one with device"),
    **all_refused(
        "the KV cache is not shared with other engines; each prefills and decodes its own requests",
        "kv_transfer_config kv_events_config",
    ),
    **ignored("the KV cache is not loaded from other engines", "max_num_inflight_kv_loads max_async_kv_loads_per_step"),
    **all_refused("weights cannot be replaced in place; load the new checkpoint", "weight_transfer_config"),
}

_MULTIMODAL = {
    **ignored(
        "prompts are text only",
        "mm_processor_kwargs limit_mm_per_prompt allowed_local_media_path media_io_kwargs default_mm_loras "
        "mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_hasher_algorithm mm_tensor_ipc "
        "mm_ipc_gpu_memory_gb mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_tp_mode "
        "mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path "
        "mm_encoder_fp8_scale_save_margin video_pruning_rate video_pruning_method encoder_cache_size "
        "ec_manager_config renderer_num_workers",
        "language_model_only interleave_mm_strings skip_mm_profiling disable_chunked_mm_input mm_device_do_normalize "
        "mm_encoder_fp8_scale_save_every_wrap enable_mm_processor_stats enable_shm_tensor_arena "
        "enable_tower_connector_lora disable_mm_preprocessor_cache",
        "allowed_media_domains",
    ),
    **all_refused(
        "a prompt is text or token ids, so leave it out",
        "ec_transfer_config ec_events_config",
        "enable_prompt_embeds enable_mm_embeds mm_encoder_only",
    ),
}

_ADAPTERS = {
    **ignored("each rank holds its own outputs' share of an adapter", switches="fully_sharded_loras"),
    **ignored("an adapter cannot add tokens", "lora_extra_vocab_size"),
    "lora_dtype": Foreign("adapters follow dtype", ("auto",)),
    **ignored(
        "an adapter is applied whole, or refused with the reason",
        "max_expert_lora_rank max_lora_cls_labels",
        "enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras",
    ),
    **all_refused("an adapter is applied to all the modules that it has, so leave it out", lists="lora_target_modules"),
}

_OUTPUTS = {
    **ignored("grammars are enforced by llguidance", "structured_outputs_config guided_decoding_backend"),
    **ignored("in the library, the markers of reasoning are read off the chat template", "reasoning_parser"),
    **all_refused("the markers of reasoning are read off the chat template, so leave it out", "reasoning_config"),
    "logits_processors": Foreign(
        "use logit_bias, allowed_token_ids or bad_words in SamplingParams", ([], ()), refused=True, many=True
    ),
    **all_refused("ban them with logit_bias in SamplingParams", lists="masked_token_ids"),
    "logprobs_mode": refused("logprobs are always taken before penalties and temperature", "raw_logprobs"),
    **all_refused(
        "a result holds only tokens, text and logprobs, so leave it out",
        "aux_output_config",
        "enable_return_routed_experts return_sampling_mask",
    ),
    **all_refused("replies carry no watermark, so leave it out", "watermark_config"),
    **all_refused("for the logprobs of given tokens, use LLM.score", switches="enable_trace_replay"),
    **all_refused("use skip_tokenizer_init, and send token ids as the prompt", switches="tokens_only"),
}

_OBSERVABILITY = {
    **ignored(
        "only `abreast serve` names models, and logs requests and statistics",
        "served_model_name",
        "disable_log_stats disable_log_requests enable_log_requests use_tqdm_on_load aggregate_engine_logging",
    ),
    **ignored(
        "messages follow the level of the `abreast` logger",
        "log_level logging_config jit_monitor_mode",
        "enable_logging_iteration_details jit_monitor_verbose fail_on_environ_validation",
    ),
    **ignored(
        "the set of metrics is fixed",
        "show_hidden_metrics_for_version kv_cache_metrics_sample custom_histogram_buckets "
        "per_request_spec_decode_metrics",
        "kv_cache_metrics cudagraph_metrics enable_mfu_metrics",
    ),
    **ignored(
        "no profiler or tracer is built in; run the program under py-spy",
        "profiler_config otlp_traces_endpoint",
        "enable_layerwise_nvtx_tracing ray_workers_use_nsight",
        "collect_detailed_traces",
    ),
}

ENGINE_OPTIONS = with_short_flags(
    _TRANSLATED | _LOADING | _KERNELS | _MEMORY | _SCHEDULING | _PARALLELISM | _MULTIMODAL | _ADAPTERS | _OUTPUTS
    | _OBSERVABILITY,
    optimization_level="-O", compilation_config="-cc", attention_config="-ac", diffusion_config="-dc",
    enable_expert_parallel="-ep", decode_context_parallel_size="-dcp", prefill_context_parallel_size="-pcp",
    data_parallel_rank="-dpn", data_parallel_start_rank="-dpr", data_parallel_size_local="-dpl",
    data_parallel_address="-dpa", data_parallel_rpc_port="-dpp", data_parallel_backend="-dpb",
    data_parallel_hybrid_lb="-dph", data_parallel_external_lb="-dpe", data_parallel_multi_port_external_lb="-dpm",
)  # fmt: skip
