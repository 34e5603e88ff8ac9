"""Runs the items of ``abreast generate``. Results are written in order, and a bad item does not stop the others."""

import dataclasses
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from abreast.chat.terminal import show
from abreast.cli.flags import reply_params
from abreast.cli.prompt_file import PROMPT_KEYS, RESULT_KEYS, Item
from abreast.core.errors import GenerationError, RequestError
from abreast.core.notices import progress
from abreast.engine import calls
from abreast.engine.engine import Engine
from abreast.engine.logprobs import LogprobTable
from abreast.engine.request import Request
from abreast.engine.results import Footprint
from abreast.system.interrupts import interrupts_deferred

_QUEUE_FACTOR = 4
"""This many times ``max_num_seqs`` items are open at once, so that the batch stays full behind one long reply."""


class Batch:
    def __init__(self, engine: Engine, defaults: Mapping[str, Any], raw: bool, system: str | None) -> None:
        self._engine, self._defaults = engine, defaults
        tokenizer = engine.model.tokenizer
        self._as_chat = not raw and tokenizer is not None and not tokenizer.templates.fault
        self._system_messages = [{"role": "system", "content": system}] if system else []

    def stream(self, item: Item) -> None:
        request = self._request(item)
        for chunk in calls.stream(self._engine, request):
            show(chunk)
        show("\n")

    def run(self, items: Sequence[Item], results: TextIO) -> None:
        engine, failures, limit = self._engine, [], _QUEUE_FACTOR * self._engine.config.max_num_seqs
        window: deque[tuple[Item, Request | str, int]] = deque()

        def write_oldest() -> None:
            item, request, _ = window.popleft()
            if isinstance(request, Request):
                engine.wait(lambda: request.finished)
            result = _result(request)
            if "error" in result:
                failures.append(f"line {item.line}: {result['error']}")
            fields = {key: value for key, value in item.fields.items() if key not in RESULT_KEYS}
            with interrupts_deferred():
                results.writelines(part.encode(errors="backslashreplace").decode() for part in _json(fields | result))
                print(file=results, flush=True)
            bar.update()

        with progress("prompts", len(items), show=not results.isatty(), delay=2, unit="") as bar:
            for item in items:
                try:
                    request = self._request(item)
                except RequestError as error:
                    window.append((item, str(error), 0))
                    continue
                size = sum(Footprint.of(request.prompt_length, request.params, engine.plan.limits.context)[:2])
                while window and (len(window) >= limit or size + sum(it[2] for it in window) > engine.plan.results):
                    write_oldest()
                engine.submit(request)
                window.append((item, request, size))
            while window:
                write_oldest()
        if failures:
            raise GenerationError(
                f"{len(failures)} of {len(items)} prompts failed, and have an error field in the results. "
                f"The first was on {failures[0]}"
            )

    def _request(self, item: Item) -> Request:
        params = reply_params(self._engine.model.defaults.sampling, {**self._defaults, **item.sampling})
        prompt: Any = {key: item.fields[key] for key in PROMPT_KEYS if item.fields.get(key) is not None}
        messages = prompt.get("messages")
        if "prompt" in prompt and self._as_chat:
            messages = [{"role": "user", "content": prompt["prompt"]}]
        if messages is None:
            if self._system_messages:
                raise RequestError("--system cannot be added to prompt_token_ids. Give messages, or leave it out.")
            return calls.prepare(self._engine, [prompt], params)[0][0]
        if not (isinstance(messages[0], dict) and messages[0].get("role") == "system"):
            messages = self._system_messages + messages
        to_prompt = calls.from_messages(self._engine, add_generation_prompt=True)
        return calls.prepare(self._engine, [messages], params, to_prompt)[0][0]


def _result(request: Request | str) -> dict[str, Any]:
    if isinstance(request, str) or request.error:
        return {"error": request if isinstance(request, str) else request.error}
    output = request.output(compact=True)
    result: dict[str, Any] = {"outputs": [], "num_prompt_tokens": request.prompt_length}
    for choice in output.outputs:
        entry = {key: getattr(choice, key) for key in ("text", "token_ids", "finish_reason", "stop_reason")}
        if choice.logprobs is not None:
            entry |= {"cumulative_logprob": choice.cumulative_logprob, "logprobs": choice.logprobs}
        result["outputs"].append(entry)
    if output.prompt_logprobs is not None:
        result["prompt_logprobs"] = output.prompt_logprobs
    return result


def _json(value: Any, depth: int = 3) -> Iterator[str]:
    """In pieces, down to the rows of a logprob table. As one string, a table would not fit in the memory plan."""
    if isinstance(value, LogprobTable) or (depth and isinstance(value, list) and value and isinstance(value[0], dict)):
        yield "["
        for index, each in enumerate(value):
            yield ", " if index else ""
            yield from _json(each, 0 if isinstance(value, LogprobTable) else depth - 1)
        yield "]"
    elif depth and isinstance(value, dict):
        yield "{"
        for index, (key, each) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key, ensure_ascii=False)}: "
            yield from _json(each, depth - 1)
        yield "}"
    else:
        yield json.dumps(value, ensure_ascii=False, default=dataclasses.asdict)
