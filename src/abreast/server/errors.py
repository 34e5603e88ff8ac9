"""Errors, in the shape of the API that was called."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from abreast.core.errors import AbreastError, ContextOverflow, RequestError, brief
from abreast.server.encoding import json_response
from abreast.server.missing_routes import hint_for
from abreast.system.reservations import NoRoom

Model = TypeVar("Model", bound=BaseModel)
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(AbreastError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else "request_too_large" if self.status == 413 else None
        return {"type": "error", "error": {"type": kind or self.body()["error"]["type"], "message": str(self)}}

    def response(self, scope: Scope) -> Response:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status)
        bodies = {"openai": self.body(), "anthropic": self.anthropic_body(), "ollama": {"error": str(self)}}
        return json_response(bodies[api_of(scope)], self.status, headers)


def route_path(scope: Scope) -> str:
    """Without the prefix of ``--root-path``."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def api_of(scope: Scope) -> Literal["openai", "anthropic", "ollama"]:
    """The API whose client has sent the request, even if its URL has a prefix too many."""
    path = route_path(scope)
    if "/v1/messages" in path or any(name == b"anthropic-version" for name, _ in scope["headers"]):
        return "anthropic"
    return "ollama" if re.search(r"/api/(?!check_health$|v1/)", path) else "openai"


def from_no_room(error: NoRoom) -> ApiError:
    status, code = (429, "queue_full") if error.for_now else (413, "request_too_large")
    return ApiError(str(error), status=status, code=code)


def from_refusal(error: RequestError, fields: Mapping[str, str], default: str) -> ApiError:
    """Finds ``param`` by the option that the engine's message names. ``fields`` maps options to request fields."""
    message = str(error)
    if isinstance(error, ContextOverflow):
        # LiteLLM, LangChain and Anthropic's clients know an overflow by these words.
        counts = f": {error.tokens} tokens > {error.context - 1} maximum" if error.tokens else ""
        lead = f"This model's maximum context length is {error.context} tokens, and the prompt is too long{counts}."
        message += " Or leave out older messages." if default == "messages" else ""
        return ApiError(f"{lead} {message}", fields.get(default, default), code="context_length_exceeded")
    if message.startswith("tools["):
        return ApiError(message, "tools")
    cause = re.split(r"(?<=[.?]) (?=[A-Z])", message)[0]
    return ApiError(
        message,
        next((fields[word] for word in re.findall(r"\w+", cause) if word in fields), fields.get(default, default)),
    )


def validated(kind: type[Model], fields: Mapping[str, Any]) -> Model:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        errors = [{**each, "loc": ("body", *each["loc"])} for each in error.errors()]
        raise from_validation(RequestValidationError(errors)) from None


def from_validation(error: RequestValidationError) -> ApiError:
    errors = error.errors()
    # A field that takes several types gives an error for each. That of the value's own type is the most useful.
    near = [each for each in errors[:4] if each["loc"][:2] == errors[0]["loc"][:2]]
    first = next((each for each in near if not each["type"].endswith("_type")), errors[0])
    if first["type"] == "json_invalid":
        return ApiError(f"The body is not JSON ({first['ctx']['error']}, at character {first['loc'][-1]}). Fix it.")
    # Where a field takes several types, the error's location ends with the name of the type that was tried.
    parts = [
        part
        for part in first["loc"][1:]
        if isinstance(part, int) or not re.search(r"\[|^(constrained-)?(str|int|bool)$", part)
    ]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")[:200]
    if not param and first["type"] == "value_error":
        return ApiError(f"{first['ctx']['error']}.")
    if not param:
        return ApiError("The body must be a JSON object.")
    if first["type"] == "missing":
        return ApiError(f"{param} is missing. Add it.", param)
    shown = "" if isinstance(first["input"], list | dict) else f", not {brief(first['input'])}"
    return ApiError(f"{param}: {first['msg'].replace(' after validation', '')}{shown}.", param)


def from_http(error: HTTPException, path: str, routes: Collection[str]) -> ApiError:
    messages = {
        400: "The body is not JSON in UTF-8, or is nested too deeply. Fix it.",
        404: f"There is no route {brief(path)}. {hint_for(path, routes)}",
        405: f"{brief(path)} does not take this method. /openapi.json lists the routes and their methods.",
    }
    return ApiError(messages.get(error.status_code, str(error.detail)), status=error.status_code)
