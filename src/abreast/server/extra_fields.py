"""Fields of a request that the server has no use for. One that would change the reply is refused."""

from collections.abc import Mapping
from typing import Any

from abreast.core.errors import brief
from abreast.core.notices import notice
from abreast.server.errors import ApiError

_TEXT_ONLY = "the model reads and writes only text"
_REFUSED = {
    "suffix": "the model only continues a text",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "chat_template": "the server's own is used, which --chat-template sets",
    "logits_processors": "use logit_bias, allowed_token_ids or bad_words",
    "cache_salt": "all clients share the prefix cache, unless the server runs with --no-enable-prefix-caching",
    "web_search_options": "the server searches nothing",
    "lora_request": "name the adapter as the model",
    **dict.fromkeys(("audio", "prompt_embeds", "mm_processor_kwargs"), _TEXT_ONLY),
}
_IGNORED_FIELDS = ("user", "metadata", "store", "service_tier", "prediction", "safety_identifier", "prompt_cache_key")
_MAX_REMEMBERED, _NAME_LENGTH = 100, 100


def refuse(extra: Mapping[str, Any] | None, reasons: Mapping[str, str]) -> None:
    """An empty value asks for nothing, and passes."""
    for name, value in (extra or {}).items():
        if value and name in reasons:
            raise ApiError(f"{name} is not supported: {reasons[name]}.", name)


class ExtraFields:
    def __init__(self) -> None:
        self._logged = set(_IGNORED_FIELDS)

    def check(self, extra: Mapping[str, Any]) -> None:
        """One that is not refused is logged once."""
        refuse(extra, _REFUSED if extra.get("modalities") == ["text"] else _REFUSED | {"modalities": _TEXT_ONLY})
        for name in extra:
            if name[:_NAME_LENGTH] not in self._logged and len(self._logged) < _MAX_REMEMBERED:
                self._logged.add(name[:_NAME_LENGTH])
                notice(f"a request has the field {brief(name)}, which is ignored.")
