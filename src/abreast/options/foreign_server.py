"""Other servers' flags that ``abreast serve`` has no option for."""

from abreast.options.foreign import Foreign

_NO_PIP = "a server that installs packages as it starts cannot be reproduced; run pip yourself, beforehand"
SERVER_OPTIONS: dict[str, Foreign] = {
    "enable_auto_tool_choice": Foreign("tool calls are always found", switch=True),
    "enable_reasoning": Foreign("reasoning is always split out", switch=True),
    "enable_prompt_tokens_details": Foreign("usage always counts cached tokens", switch=True),
    "enable_request_id_headers": Foreign("a reply's id is in its body", switch=True),
    "disable_fastapi_docs": Foreign("there is only /openapi.json", switch=True),
    "disable_frontend_multiprocessing": Foreign("the server and the scheduler share one process", switch=True),
    "engine_use_ray": Foreign("the server and the scheduler share one process", switch=True),
    "api_server_count": Foreign("the server and the scheduler share one process", (1,)),
    "chat_template_content_format": Foreign("text parts are always joined to one string", ("auto", "string")),
    "enable_cpm_chat": Foreign("the model's chat template is used; give another with --chat-template", switch=True),
    "disable_flash_attention": Foreign("kernels pass a self-test; --no-tuned-kernels turns them off", switch=True),
    "disable_tensor_parallel": Foreign("ranks always split each layer, which fits the same models", switch=True),
    "return_tokens_as_token_ids": Foreign("set that field in a request instead", refused=True, switch=True),
    "pip": Foreign(_NO_PIP, refused=True),
    "zhilight_version": Foreign(_NO_PIP, refused=True),
}
