"""The lines of OpenAI's Batch API, which ``abreast run-batch`` reads."""

from typing import Any

from abreast.batch.lines import Line, read_lines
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
        if str(value.get("method") or "POST").strip().upper() != "POST":
            raise RequestError(f"method must be POST, not {brief(value['method'])}.")
        return Line(number, value, for_server=True)

    return read_lines(text, name, _EXAMPLE, check)
