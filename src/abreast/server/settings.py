"""The server's own options, and its limits."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from abreast.api.beam_params import MAX_BEAMS
from abreast.core.errors import ConfigError
from abreast.core.sizes import MIB
from abreast.options.kinds import (
    MAPPING,
    PATH,
    SIZE,
    SWITCH,
    TEXT,
    TEXTS,
    Kind,
    check_options,
    choice,
    option,
    real,
    whole,
)
from abreast.text.chat import known
from abreast.text.messages import RESERVED_VARIABLES

MAX_CHOICES = 128
MAX_SEQUENCES = 512
"""In one request: its prompts times n."""
MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_MESSAGES, MAX_TOOLS, MAX_BAD_WORDS = 4096, 128, 1024
MAX_PARTS = 4 * MAX_MESSAGES
MAX_INPUTS = 2048
"""The texts to embed, or the documents to rerank, in one request."""


def _listed(text: str) -> Any:
    """JSON, as in vLLM, or plain words with commas between."""
    return json.loads(text) if text.lstrip().startswith("[") else [word.strip() for word in text.split(",")]


def _keys(given: Any) -> list[str]:
    """No header can hold a line break, so each line is a key."""
    lines = (line.strip() for text in ([given] if isinstance(given, str) else given) for line in str(text).split("\n"))
    return list(dict.fromkeys(filter(None, lines)))


_LIST = Kind('a JSON list, such as ["https://example.com"]', TEXTS.convert, _listed)
_KEYS = Kind("a string", _keys)
_ROOT = Kind("a path such as /llm", lambda path: f"/{path.strip('/')}".rstrip("/"))
_CALLS = choice("auto", *known.CALLS, **known.CALL_ALIASES)
_REASONING = choice(*known.REASONING, "none", **known.REASONING_ALIASES)


@dataclass(frozen=True)
class ServerConfig:
    host: str = option("127.0.0.1", TEXT, "The address to listen on. 0.0.0.0 opens the server to other machines.")
    port: int = option(8000, whole(0, 65535), "0 takes a free one.")
    uds: str | None = option(None, PATH, "The path of a Unix domain socket to listen on, in place of host and port.")
    api_key: list[str] | None = option(
        None,
        _KEYS,
        "Clients must send one of these keys. Also ABREAST_API_KEY, VLLM_API_KEY or, for several, ABREAST_API_KEYS.",
        secret=True,
    )
    served_model_name: list[str] | None = option(None, TEXTS, "The names that requests may use, in place of MODEL.")
    response_role: str = option("assistant", TEXT, "The role of a reply.")
    root_path: str = option("", _ROOT, "The prefix under which a proxy serves it.")
    middleware: list[str] | None = option(
        None, TEXTS, "An ASGI class or an async function, as module.name. Repeat it for several."
    )

    allowed_origins: list[str] | None = option(None, _LIST, "Pages of these origins may call it. By default none may.")
    allowed_methods: list[str] | None = option(None, _LIST, "For those origins. The default is all.")
    allowed_headers: list[str] | None = option(None, _LIST, "For those origins. The default is all.")
    allow_credentials: bool = option(False, SWITCH, "Let those origins send cookies.")
    ssl_certfile: str | None = option(None, PATH, "The certificate, for HTTPS.")
    ssl_keyfile: str | None = option(None, PATH, "Its key.")
    ssl_ca_certs: str | None = option(None, PATH, "The authorities that sign clients' certificates.")
    ssl_cert_reqs: int = option(0, whole(0, 2), "A client's certificate is ignored (0), optional (1) or required (2).")

    tool_call_parser: str = option(
        "auto", _CALLS, "The format of tool calls, by vLLM's names. auto reads it off the chat template."
    )
    reasoning_parser: str = option(
        "think",
        _REASONING,
        "The markers of reasoning. think reads them off the template; none leaves them in the text.",
    )
    default_chat_template_kwargs: Mapping[str, Any] | None = option(
        None,
        MAPPING,
        'Variables of the chat template, such as {"enable_thinking": false}. A request may override them.',
    )
    ignore_eos: bool = option(False, SWITCH, "For every request, go on past the end-of-sequence tokens.")
    allow_runtime_lora_updating: bool = option(
        False,
        SWITCH,
        "Let clients load and unload adapters, from any folder or Hub id. Also VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.",
    )

    dyn_max_batch_size: int | None = option(
        None, whole(1), "The most prompts that run at once in a replica. Beams do not count."
    )
    dyn_max_beam_size: int = option(16, whole(1, MAX_BEAMS), "The widest beam search that a request may ask for.")
    max_queued_sequences: int = option(1024, whole(1), "With this many open for each replica, more get 429.")
    max_body_size: int = option(8 * MIB, SIZE, "A larger request gets 413.")
    drain_seconds: float = option(60.0, real(0, 86400), "How long open requests may go on after SIGTERM.")

    log_format: str = option("text", choice("text", "json"), "json logs one object on each line.")
    uvicorn_log_level: str = option(
        "info", choice("critical", "error", "warning", "info", "debug", "trace"), "What the web server logs."
    )
    disable_uvicorn_access_log: bool = option(False, SWITCH, "Log no line for each request.")
    disable_log_stats: bool = option(False, SWITCH, "Log no line of statistics every ten seconds of work.")
    enable_log_requests: bool = option(False, SWITCH, "Log each request's prompt.")
    disable_log_requests: bool = option(False, SWITCH, "Log no prompt, which is the default.")
    max_log_len: int | None = option(None, whole(0), "Log at most this many characters or ids of a prompt.")

    def __post_init__(self) -> None:
        check_options(self, ConfigError)
        for name in sorted((self.default_chat_template_kwargs or {}).keys() & set(RESERVED_VARIABLES)):
            raise ConfigError(f"--default-chat-template-kwargs may not set {name}. Leave it out.")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ConfigError("The other ssl flags need --ssl-certfile. Give it, or leave them out.")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError("No client's certificate can be checked without --ssl-ca-certs. Give it.")
