"""Where an endpoint is and how it is called: from a URL, or from one of OpenCompass's API models."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from abreast.core.errors import ConfigError, UnknownOptionError
from abreast.evaluate import opencompass
from abreast.options.kinds import MAPPING, TEXT, TEXTS, Kind, real, whole

CONCURRENCY, RETRIES = 8, 8
MAX_CONCURRENCY = 1024
_TIMEOUT = 3600.0
_OPENAI = "https://api.openai.com/v1"
_KEY_KEYS = ("key", "api_key", "token")
_URL_KEYS = ("openai_api_base", "api_addr", "url")
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "seed")
OWN_KEYS = (
    *(*_KEY_KEYS, "org", "openai_proxy_url", "query_per_second", "retry", "max_workers", "timeout", *SAMPLING_KEYS),
    *("extra_body", "openai_extra_kwargs", "max_completion_tokens", "model_name", *_URL_KEYS),
)
_SHARED_KEYS = (
    *("type", "abbr", "path", "generation_kwargs", "gen_config", "chat_template_kwargs", "meta_template"),
    *("max_out_len", "min_out_len", "stop_words", "end_str", "run_cfg", "pred_postprocessor"),
)
_OTHER_PROTOCOLS = re.compile(r"API|^(?:Claude|Gemini|TeleChat)")


@dataclass(frozen=True)
class EndpointSettings:
    url: str
    """Up to and with ``/v1``."""
    model: str | None
    """None: the one that it lists."""
    key: str = field(repr=False)
    concurrency: int
    retries: int
    per_second: float | None = None
    timeout: float = _TIMEOUT
    proxy: str | None = field(default=None, repr=False)
    organization: str | None = None
    length_field: str = "max_tokens"
    extra_body: Mapping[str, Any] = field(default_factory=dict)


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def entry_of(name: str) -> dict[str, Any]:
    """``http://host:8000/v1#model`` as a model file would give it."""
    url, _, model = name.partition("#")
    _base_url(url)  # before any message can show it
    return {"abbr": name, "openai_api_base": url, "path": model or None}


def is_remote(entry: Mapping[str, Any]) -> bool:
    kind = opencompass.type_of(entry)
    return bool(entry.keys() & {"key", *_URL_KEYS} or "OpenAI" in kind or _OTHER_PROTOCOLS.search(kind))


def continues_text(entry: Mapping[str, Any]) -> bool:
    """LMDeploy's client writes the prompt itself, by the file's meta template."""
    return opencompass.type_of(entry) == "TurboMindAPIModel"


def read_settings(entry: Mapping[str, Any], flags: Mapping[str, Any]) -> EndpointSettings:
    """``flags`` are under the file's keys, and win over it."""
    kind, given = opencompass.type_of(entry), {**entry, **flags}
    named = next((entry[key] for key in _URL_KEYS if entry.get(key)), None)
    speaks_it = entry.keys() & {"openai_api_base", "api_addr"} or str(named).rstrip("/").endswith("/chat/completions")
    if kind and "OpenAI" not in kind and not speaks_it:
        raise ConfigError(
            f"the type {kind} calls an API of its own. If that service is also OpenAI-compatible, use type=OpenAISDK "
            "with its openai_api_base."
        )
    for key in entry.keys() - {*OWN_KEYS, *_SHARED_KEYS}:
        if foreign := opencompass.API_KEYS.get(key) or opencompass.MODEL_KEYS.get(key):
            foreign.judge(key, entry[key], ConfigError)
        else:
            raise UnknownOptionError.among(str(key), [*OWN_KEYS, *_SHARED_KEYS], "a key of an API model")

    def get(name: str, kind: Kind, default: Any = None) -> Any:
        return default if given.get(name) is None else kind.check(name, given[name], ConfigError)

    extra = get("openai_extra_kwargs", MAPPING, {})
    body = (
        extra | MAPPING.check("extra_body", extra.get("extra_body") or {}, ConfigError) | get("extra_body", MAPPING, {})
    )
    if sdk_only := body.keys() & {"extra_headers", "extra_query", "stream", "n", "messages", "model"}:
        raise ConfigError(f"{min(sdk_only)} cannot be added to a request. Leave it out.")
    body |= {"chat_template_kwargs": options} if (options := get("chat_template_kwargs", MAPPING)) else {}
    return EndpointSettings(
        url=_base_url(_first("openai_api_base", named) or os.environ.get("OPENAI_BASE_URL") or _OPENAI),
        model=get("path", TEXT) or get("model_name", TEXT),
        key=_key(next((given[name] for name in _KEY_KEYS if name in given), "ENV")),
        concurrency=get("max_workers", whole(1, MAX_CONCURRENCY), CONCURRENCY),
        retries=get("retry", whole(0), RETRIES),
        per_second=get("query_per_second", real(0, above=True)),
        timeout=get("timeout", real(0, above=True), _TIMEOUT),
        proxy=_from_environment(_first("openai_proxy_url", entry.get("openai_proxy_url")), "OPENAI_PROXY_URL") or None,
        organization=_first("org", entry.get("org")) or None,
        length_field="max_completion_tokens" if entry.get("max_completion_tokens") else "max_tokens",
        extra_body={name: value for name, value in body.items() if name != "extra_body"},
    )


def _first(name: str, value: Any) -> str:
    """OpenCompass takes a list, and uses each in turn. The value may be secret, so no message shows it."""
    try:
        return next(iter(TEXTS.convert(value or [])), "")
    except (ValueError, TypeError):
        raise ConfigError(f"{name} must be a string. Put quotes around it.") from None


def _from_environment(value: str, variable: str) -> str:
    return os.environ.get(variable, "").partition(",")[0] if value == "ENV" else value


def _key(given: Any) -> str:
    key = _from_environment(_first("key", given), "OPENAI_API_KEY").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("the API key holds a character that no header may have. Copy it again.")
    return key


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        usable = is_url(url) and parts.hostname and parts.port != 0 and not re.search(r"[^!-~]", url)
    except ValueError:
        usable = False
    if "@" in url or "?" in url:
        raise ConfigError("An endpoint's URL may hold no password and no query. Put the key in OPENAI_API_KEY.")
    if not usable:
        raise ConfigError(f"{url!r} is no URL. Give one such as http://127.0.0.1:8000/v1.")
    path = re.sub(r"(?:/chat)?/completions$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"
