"""``/tokenize``, ``/detokenize`` and ``/tokenizer_info``"""

from typing import Any

from abreast.server.chat import chat_of
from abreast.server.errors import ApiError
from abreast.server.protocol import DetokenizeBody, TokenizeBody
from abreast.server.service import Service
from abreast.system.reservations import account

_MAX_CONTEXTS = 8
"""A text longer than the context may be tokenized, but within a limit."""
_MIN_LIMIT = 1 << 17
_ID_BYTES, _STRING_BYTES, _TEXT_BYTES = 64, 160, 16
"""In a reply and its JSON: for an id, for a token as a string, and for each byte of text."""


def _limit(service: Service) -> int:
    return max(_MIN_LIMIT, _MAX_CONTEXTS * service.engine.plan.limits.context)


def _text_bytes(service: Service, ids: list[int]) -> int:
    pieces = service.engine.admission.tokenizer.pieces
    return sum(_STRING_BYTES + _TEXT_BYTES * len(pieces[token]) for token in ids)


def encoded(service: Service, text: str, add_special_tokens: bool, field: str) -> list[int]:
    tokenizer = service.engine.admission.tokenizer
    if len(tokenizer.tail(text, _limit(service))) < len(text):
        raise ApiError(f"The text has over {_limit(service)} tokens. Send it in parts.", field)
    return tokenizer.encode(text, add_special_tokens)


def tokenize(service: Service, body: TokenizeBody) -> dict[str, Any]:
    if (body.prompt is None) == (not body.messages):
        raise ApiError("Give either a prompt or messages.", "prompt")
    tokenizer, is_chat = service.engine.admission.tokenizer, body.prompt is None
    text = service.engine.admission.chats.prompt(chat_of(service, body))[0] if body.prompt is None else body.prompt
    special = not is_chat if body.add_special_tokens is None else body.add_special_tokens
    ids = encoded(service, text, special, "messages" if is_chat else "prompt")
    account().reserve(len(ids) * _ID_BYTES + (_text_bytes(service, ids) if body.return_token_strs else 0))
    strings = tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
    context = service.engine.plan.limits.context
    return {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": strings}


def detokenize(service: Service, body: DetokenizeBody) -> dict[str, Any]:
    tokenizer = service.engine.admission.tokenizer
    if len(body.tokens) > _limit(service):
        raise ApiError(f"tokens has over {_limit(service)} ids. Send them in parts.", "tokens")
    if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < len(tokenizer):
        raise ApiError(f"tokens holds an id outside the vocabulary. Use ids from 0 to {len(tokenizer) - 1}.", "tokens")
    account().reserve(_text_bytes(service, body.tokens))
    return {"prompt": tokenizer.decode(body.tokens)}


def info(service: Service) -> dict[str, Any]:
    tokenizer = service.engine.admission.tokenizer
    roles = {role: getattr(tokenizer, role) for role in ("bos_token", "eos_token", "unk_token", "pad_token")}
    sizes = {"model_max_length": service.engine.plan.limits.context, "vocab_size": len(tokenizer)}
    return {"tokenizer_class": "PreTrainedTokenizerFast", **roles, **sizes, "chat_template": tokenizer.chat_template}
