"""Errors in OpenAI's shape."""

import re
from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from abreast.core.errors import AbreastError, RequestError, brief
from abreast.server.encoding import encode
from abreast.system.reservations import NoRoom

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


class ApiError(AbreastError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status)
        return json_response(self.body(), self.status, headers)


def from_no_room(error: NoRoom) -> ApiError:
    status, code = (429, "queue_full") if error.for_now else (413, "request_too_large")
    return ApiError(str(error), status=status, code=code)


def from_refusal(error: RequestError, fields: Mapping[str, str], default: str) -> ApiError:
    """Finds ``param`` by the option that the engine's message names. ``fields`` maps options to request fields."""
    message = str(error)
    if "must fit in a context" in message:
        message += " Or leave out older messages." if default == "messages" else ""
        return ApiError(message, default, code="context_length_exceeded")
    cause = re.split(r"(?<=[.?]) (?=[A-Z])", message)[0]
    return ApiError(message, next((fields[word] for word in re.findall(r"\w+", cause) if word in fields), default))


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
    if not param:
        return ApiError("The body must be a JSON object.")
    if first["type"] == "missing":
        return ApiError(f"{param} is missing. Add it.", param)
    shown = "" if isinstance(first["input"], list | dict) else f", not {brief(first['input'])}"
    return ApiError(f"{param}: {first['msg'].replace(' after validation', '')}{shown}.", param)


def from_http(error: HTTPException, path: str) -> ApiError:
    messages = {
        400: "The body is not JSON in UTF-8, or is nested too deeply. Fix it.",
        404: f"There is no route {brief(path)}. An OpenAI client's base_url ends in /v1.",
        405: f"{brief(path)} does not take this method.",
    }
    return ApiError(messages.get(error.status_code, str(error.detail)), status=error.status_code)
