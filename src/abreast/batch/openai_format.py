"""The lines of OpenAI's Batch API, which ``abreast run-batch`` reads and writes."""

from collections.abc import Sequence
from typing import Any

from abreast.batch.lines import Json, Line, Result, digest, read_lines
from abreast.core.errors import RequestError, brief

_EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [...]}}'


def read_requests(text: str, name: str) -> list[Line]:
    """A body is judged when it runs, and fails alone."""
    numbers: dict[str | int, int] = {}

    def check(number: int, value: Any) -> Line:
        if not (isinstance(value, dict) and isinstance(value.get("body"), dict) and isinstance(value.get("url"), str)):
            is_prompt = isinstance(value, dict) and value.keys() & {"prompt", "messages"}
            fix = "Give the file to `abreast generate --prompts`" if is_prompt else f"Write it like {_EXAMPLE}"
            raise RequestError(f"it needs a url and a body, and is {brief(value)}. {fix}.")
        if not isinstance(custom_id := value.get("custom_id"), str | int):
            raise RequestError(f"custom_id must be a string, not {brief(custom_id)}. Give each line its own.")
        if (first := numbers.setdefault(custom_id, number)) != number:
            raise RequestError(f"line {first} has the custom_id {brief(custom_id)} too. Give each line its own.")
        if str(value.get("method") or "POST").upper() != "POST":
            raise RequestError(f"method must be POST, not {brief(value['method'])}.")
        return Line(number, value, for_server=True)

    return read_lines(text, name, _EXAMPLE, check)


def result_of(line: Line, name: str, status: int, body: Json, cached_tokens: bool) -> Result:
    """Takes out of the server's reply what would differ between two runs: the time, random ids and cache hits."""
    error = None
    if status == 200:
        body |= {"id": f"{body['id'].partition('-')[0]}-{name}", "created": 0}
        name_tool_calls(body["choices"], name)
        if not cached_tokens:
            body["usage"]["prompt_tokens_details"] = None
    else:  # OpenAI gives the error as the body, and vLLM beside it
        error = {"code": body["error"]["code"] or body["error"]["type"], "message": body["error"]["message"]}
    response = {"status_code": status, "request_id": f"req_{name}", "body": body}
    fields = {"id": f"batch_req_{name}", "custom_id": line.fields["custom_id"], "response": response, "error": error}
    return Result(fields, error["message"] if error else None)


def name_tool_calls(choices: Sequence[Json], name: str) -> None:
    calls = [call for choice in choices for call in choice.get("message", {}).get("tool_calls", ())]
    for index, call in enumerate(calls):
        call["id"] = f"call_{digest([name, index])}"
