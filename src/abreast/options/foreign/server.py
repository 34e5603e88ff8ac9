"""Other servers' flags that ``abreast serve`` has no option for."""

from abreast.options.foreign.entry import Foreign, all_refused, ignored, refused

_ONE_PROCESS = "the server and the scheduler share one process"

_VLLM = {
    **ignored("tool calls are always found", switches="enable_auto_tool_choice"),
    **ignored("reasoning is always split out", switches="enable_reasoning"),
    **ignored("usage always counts cached tokens", switches="enable_prompt_tokens_details"),
    **ignored(
        "each whole reply has its usage, and so does a stream that sets stream_options.include_usage",
        switches="enable_force_include_usage",
    ),
    **ignored('tools are always left out with tool_choice "none"', switches="exclude_tools_when_tool_choice_none"),
    "enable_request_id_headers": Foreign("X-Request-Id is always sent", (True,), switch=True),
    "enable_tokenizer_info_endpoint": Foreign("/tokenizer_info is always there", (True,), switch=True),
    **ignored("there is only /openapi.json", switches="disable_fastapi_docs enable_offline_docs"),
    **ignored(_ONE_PROCESS, switches="disable_frontend_multiprocessing engine_use_ray"),
    "api_server_count": Foreign(_ONE_PROCESS, (1,), flags=("-asc",)),
    **ignored("only node 0 listens for requests", "headless_client_handshake_address", "headless"),
    **ignored(
        "/health speaks for all replicas",
        "data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s "
        "dp_supervisor_probe_failure_threshold",
    ),
    "chat_template_content_format": Foreign("text parts are always joined to one string", ("auto", "string")),
    **ignored("load and times are reported at /metrics", "", "enable_server_load_tracking enable_per_request_metrics"),
    **ignored("replies are never logged", switches="enable_log_outputs", on="enable_log_deltas"),
    **ignored("the log has the traceback of each unexpected error", switches="log_error_stack"),
    **ignored("--disable-uvicorn-access-log is for all routes or none", "disable_access_log_for_endpoints"),
    **ignored("a stream sends nothing while it waits, so give a proxy a long read timeout", "sse_keep_alive_interval"),
    **ignored("replies have no system_fingerprint", "fingerprint_mode fingerprint_value"),
    **ignored(
        "--max-body-size limits a request", "h11_max_incomplete_event_size h11_max_header_count max_tokenize_tokens"
    ),
    **ignored(
        "the routes that it is for are not served",
        "cohere_format endpoint_plugin_stop_timeout",
        "trust_request_mm_kwargs",
        on="cohere_is_reasoning_model enable_flash_late_interaction",
    ),
    **all_refused("set that field in a request instead", switches="return_tokens_as_token_ids"),
    **all_refused("the server's template is used, which --chat-template sets", switches="trust_request_chat_template"),
    **all_refused("let clients send an effort that the template knows", "reasoning_effort_map"),
    "anthropic_disabled_thinking_effort": refused('disabled thinking is the effort "none"', "auto", "none"),
    "tool_strict_level": refused("set strict on a tool, or tool_choice, in the request", "auto"),
    **all_refused("there are no plug-ins; choose a format with --tool-call-parser", "tool_parser_plugin"),
    **all_refused("the server runs no tools; the client does", "tool_server"),
    **all_refused(
        "use the HTTP routes; /v1/completions also takes token ids",
        "grpc_port mm_tensor_refs_config",
        "grpc enable_scale_out enable_prompt_token_ids",
    ),
    **all_refused("put a reverse proxy in front of the server for that", "ssl_ciphers", "enable_ssl_refresh"),
}

_ZHILIGHT = {
    **ignored("the model's chat template is used; give another with --chat-template", switches="enable_cpm_chat"),
    **ignored("kernels pass a self-test; --no-tuned-kernels turns them off", switches="disable_flash_attention"),
    **ignored("ranks always split each layer, which fits the same models", switches="disable_tensor_parallel"),
    **dict.fromkeys(
        ("pip", "zhilight_version"),
        refused("a server that installs packages as it starts cannot be reproduced; run pip yourself, beforehand"),
    ),
}

SERVER_OPTIONS: dict[str, Foreign] = _VLLM | _ZHILIGHT
